package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// lowSpaceShare is the part of a pool or a volume, one in so many, below which free space is low.
	lowSpaceShare = 20

	checkDisk = "check the pool's directory, and the disk that holds it"
)

// Examine returns what is wrong with the pool on this node. With fix it first
// makes the repairs that are always safe, and marks the findings that they clear.
func (e *Engine) Examine(ctx context.Context, fix bool) []backends.Finding {
	var findings []backends.Finding
	if e.pool.Kind.Block {
		findings = slices.Concat(
			host.NeedTools(backends.Fault, "mkfs.ext4", "e2fsck", "resize2fs", "blkid"), host.NeedModule(backends.Fault, "ext4"),
			host.NeedTools(backends.Warning, "mkfs.xfs", "xfs_growfs"), host.NeedModule(backends.Warning, "xfs"))
	}
	if examiner, ok := e.backend.(backends.Examiner); ok {
		findings = append(findings, examiner.ExamineNode(ctx)...)
	}
	// What needs no server comes first, in case the server takes all of the time.
	found, err := e.scanNode()
	findings = append(findings, backends.Trouble("records", e.pool.Dir(), err, checkDisk)...)
	for _, key := range slices.Sorted(maps.Keys(found)) {
		findings = append(findings, e.examineLocked(ctx, key, fix, func(ctx context.Context, h *held) []backends.Finding {
			return h.examineRecords(ctx, found[key])
		})...)
	}
	findings = append(findings, e.examineClients(ctx)...)
	volumes, err := e.Contents(ctx)
	if err != nil && len(volumes) == 0 {
		return append(findings, backends.Trouble("storage", e.pool.Kind.Name, err, "check the storage, and the pool's settings and credentials")...)
	}
	for _, v := range slices.DeleteFunc(volumes, func(v backends.Volume) bool { return isSnapshot(v.Labels.Name) }) {
		findings = append(findings, e.examineLocked(ctx, v.Key, fix, func(ctx context.Context, h *held) []backends.Finding {
			return h.examineVolume(ctx, v)
		})...)
	}
	return slices.Concat(findings, backends.Trouble("storage", e.pool.Kind.Name, err, "repair or restore what the message names"), e.examineDebris(ctx), e.examineSpace(ctx))
}

// examineLocked holds the lock so that a call in progress is not taken for a leftover.
func (e *Engine) examineLocked(ctx context.Context, key string, fix bool, look func(context.Context, *held) []backends.Finding) (findings []backends.Finding) {
	err := e.locked(ctx, key, func(ctx context.Context, h *held) error {
		h.keepsData = true
		findings = look(ctx, h)
		for i, f := range findings {
			if !fix || f.Fix == nil {
				continue
			}
			same := func(other backends.Finding) bool { return other.Check == f.Check && other.Subject == f.Subject }
			if err := f.Fix(ctx); err != nil {
				findings[i].Problem += "; the repair failed: " + err.Error()
			} else if !slices.ContainsFunc(look(ctx, h), same) {
				findings[i].Severity = backends.Fixed
			}
		}
		return nil
	})
	return append(findings, backends.Trouble("records", key, err, checkDisk)...)
}

func (h *held) examineRecords(ctx context.Context, found traces) []backends.Finding {
	uses, err := h.uses(h.key)
	findings := backends.Trouble("records", h.key, err, checkDisk)
	isStale := h.countState(found.targets) > len(uses)
	for _, u := range uses {
		switch {
		case u.doubt != nil:
			findings = append(findings, backends.Trouble("records", h.path(recordsDir, h.key, u.id), u.doubt, "unmount the volume's directories, or remove the record if nothing is mounted")...)
		case u.mounted:
			findings = append(findings, h.examineMount(ctx, u)...)
		case !u.Ephemeral:
			isStale = true
		case u.podIsGone():
			findings = append(findings, backends.Finding{
				Check: "records", Subject: u.Volume, Severity: backends.Warning,
				Problem: "this ephemeral volume's pod is gone", Remedy: "run `stowage gc`, which removes it with its data",
			})
		}
	}
	if isStale {
		findings = append(findings, backends.Finding{
			Check: "records", Subject: h.key, Severity: backends.Fault,
			Problem: "a killed call or a vanished mount has left records, and perhaps a device", Remedy: "run `stowage gc`",
			Fix: func(ctx context.Context) error { return h.collect(ctx, traces{targets: found.targets}) },
		})
	}
	return findings
}

func (h *held) examineMount(ctx context.Context, u use) []backends.Finding {
	if visible, _ := host.IsMountPoint(u.Dir); !visible {
		return nil // it is in another mount namespace
	}
	space, err := host.Probe(ctx, u.Dir)
	if err != nil {
		return deadMount(u.Dir, err)
	}
	if space.Free < space.Total/lowSpaceShare && h.pool.EnforcesSize(h.key) {
		return []backends.Finding{{
			Check: "space", Subject: u.Dir, Severity: backends.Warning,
			Problem: fmt.Sprintf("volume %q has only %s free", u.Volume, backends.FormatSize(space.Free)), Remedy: "grow it, or remove files",
		}}
	}
	return nil
}

// examineClients looks at the FUSE mounts that the backend has made in the pool.
func (e *Engine) examineClients(ctx context.Context) []backends.Finding {
	dirs, err := host.FUSEMounts(followLinks(e.pool.Dir()))
	findings := backends.Trouble("mounts", e.pool.Dir(), err, "mount /proc")
	for _, dir := range dirs {
		_, err := host.Probe(ctx, dir)
		findings = append(findings, deadMount(dir, err)...)
	}
	return findings
}

func deadMount(dir string, err error) []backends.Finding {
	if err != nil {
		err = fmt.Errorf("the client behind this mount is dead or stuck: %w", err)
	}
	return backends.Trouble("mounts", dir, err, "delete the pods that use it, or unmount their volumes; the next mount starts a new client")
}

func (h *held) examineVolume(ctx context.Context, v backends.Volume) (findings []backends.Finding) {
	// It may have changed since it was listed. To ask a server again is worth it only for a finding.
	if v.Labels.Growing || h.pool.Kind.Reach == backends.OwnNode {
		var err error
		if v, err = h.backend.Lookup(ctx, h.key); err != nil {
			return nil
		}
	}
	if examiner, ok := h.backend.(backends.VolumeExaminer); ok {
		findings = examiner.ExamineVolume(ctx, v)
	}
	if !v.Labels.Growing {
		return findings
	}
	growth := backends.Finding{
		Check: "growth", Subject: v.Labels.Name, Severity: backends.Fault,
		Problem: "its filesystem is smaller than its " + backends.FormatSize(v.Size), Remedy: "restart its pods; the next mount finishes the growth",
	}
	// Opening a shared volume that is idle here could take it from the node that is about to need it.
	if uses, _ := h.uses(h.key); len(uses) > 0 || h.pool.Kind.Reach == backends.OwnNode {
		growth.Fix = func(ctx context.Context) error {
			err := h.withStaged(ctx, v, false, func(ctx context.Context, s *staged) error { return s.growTo(ctx, v.Size) })
			_, releaseErr := h.release(ctx)
			return errors.Join(err, releaseErr)
		}
	}
	return append(findings, growth)
}

func (e *Engine) examineDebris(ctx context.Context) (findings []backends.Finding) {
	sweeper, ok := e.backend.(backends.Sweeper)
	if !ok {
		return nil
	}
	keys, _ := sweeper.Debris(ctx) // List has told of storage that does not answer
	for _, key := range keys {
		findings = append(findings, backends.Finding{
			Check: "debris", Subject: key, Severity: backends.Warning,
			Problem: "a creation, copy or deletion is under way, or was cut short", Remedy: "run `stowage gc`, which removes what is left of it",
		})
	}
	return findings
}

func (e *Engine) examineSpace(ctx context.Context) []backends.Finding {
	space, err := e.Space(ctx)
	if space == nil || err != nil || space.Free >= space.Total/lowSpaceShare {
		return backends.Trouble("space", e.pool.Dir(), err, checkDisk)
	}
	low := backends.Finding{
		Check: "space", Subject: e.pool.Dir(), Severity: backends.Warning,
		Problem: fmt.Sprintf("the pool has %s of %s left to give", backends.FormatSize(space.Free), backends.FormatSize(space.Total)),
		Remedy:  "remove volumes or snapshots that are not needed, or enlarge the disk",
	}
	if space.Free == 0 {
		low.Severity = backends.Fault
	}
	return []backends.Finding{low}
}

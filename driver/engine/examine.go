package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/blockfs"
)

const (
	// lowSpaceShare is the part of a pool or a volume, one in so many, below which free space is low.
	lowSpaceShare = 20

	diskRemedy     = "check the pool's directory, and the disk that holds it"
	storageRemedy  = "check the storage, and the pool's settings and credentials"
	identityRemedy = "bring back the pool's own storage; only `stowage install --new-storage` accepts other storage"

	// busyCheck is that of a volume which could not be examined, after at most maxLockPatience.
	busyCheck       = "busy"
	maxLockPatience = 5 * time.Second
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
	if examiner, ok := e.backend.(backends.NodeChecker); ok {
		findings = append(findings, examiner.ExamineNode(ctx)...)
	}
	if _, err := e.checkDisk(ctx); err != nil {
		return append(findings, backends.Trouble("identity", e.pool.Dir(), err, identityRemedy)...)
	}
	if unwritable := e.examineDisk(ctx); unwritable != nil {
		return append(findings, unwritable...) // no volume could be locked
	}
	impatient := *e
	impatient.lockPatience = min(maxLockPatience, e.pool.Timeout/4)
	// What needs no server comes first, in case the server takes all of the time.
	findings = slices.Concat(findings, impatient.examineNode(ctx, fix), impatient.examineStorage(ctx, fix))
	seen := map[[2]string]bool{}
	return slices.DeleteFunc(findings, func(f backends.Finding) bool {
		// Each of a volume's checks may have found it locked.
		id := [2]string{f.Check, f.Subject}
		isRepeat := f.Check == busyCheck && seen[id]
		seen[id] = true
		return isRepeat
	})
}

// examineDisk finds a pool whose own disk takes no writes.
func (e *Engine) examineDisk(ctx context.Context) []backends.Finding {
	if findings := e.examineWritable(); findings != nil || host.CheckDir(e.pool.Dir()) != nil {
		return findings
	}
	if frozen, _ := blockfs.IsFrozen(ctx, e.pool.Dir()); frozen {
		return backends.Trouble("disk", e.pool.Dir(), errors.New("it is frozen or stuck, so calls run into their deadline"), "thaw it with `fsfreeze -u`, or see dmesg")
	}
	return nil
}

func (e *Engine) examineNode(ctx context.Context, fix bool) []backends.Finding {
	ctx, cancel := withShareOfTime(ctx, 2)
	defer cancel()
	found, err := e.scanNode()
	maps.DeleteFunc(found, func(key string, _ traces) bool { return e.hasLongCall(key) })
	mounts, mountsErr := mountsByDir()
	return slices.Concat(
		backends.Trouble("records", e.pool.Dir(), err, diskRemedy), backends.Trouble("mounts", e.pool.Dir(), mountsErr, "mount /proc"),
		e.examineEach(ctx, slices.Sorted(maps.Keys(found)), fix, func(ctx context.Context, h *held) []backends.Finding {
			return h.examineRecords(ctx, found[h.key], mounts)
		}),
		e.examineClients(ctx))
}

func (e *Engine) examineStorage(ctx context.Context, fix bool) (findings []backends.Finding) {
	var volumes []backends.Volume
	var listErr error
	err := host.Within(ctx, func() error {
		volumes, listErr = e.Contents(ctx)
		return nil
	})
	if err != nil {
		return backends.Trouble("storage", e.pool.Kind.Name, fmt.Errorf("it does not answer: %w", err), storageRemedy)
	}
	unreadable, err := splitListError(listErr)
	if errors.As(err, new(foreignStorage)) {
		return backends.Trouble("identity", e.pool.Kind.Name, err, identityRemedy)
	}
	if findings = backends.Trouble("storage", e.pool.Kind.Name, err, storageRemedy); err != nil && len(volumes) == 0 {
		return findings
	}
	for _, volume := range unreadable {
		findings = append(findings, backends.Trouble("storage", volume.Key, volume, "repair or restore what the message names")...)
	}
	byKey := map[string]backends.Volume{}
	for _, v := range volumes {
		if !isSnapshot(v.Labels.Name) || e.pool.Kind.Reach == backends.OwnNode {
			byKey[v.Key] = v
		}
	}
	return slices.Concat(findings, e.examineEach(ctx, slices.Sorted(maps.Keys(byKey)), fix, func(ctx context.Context, h *held) []backends.Finding {
		return h.examineVolume(ctx, byKey[h.key])
	}), e.examineDebris(ctx), e.examineSpace(ctx))
}

func (e *Engine) examineEach(ctx context.Context, keys []string, fix bool, look func(context.Context, *held) []backends.Finding) []backends.Finding {
	return slices.Concat(forEach(ctx, keys,
		func(key string) []backends.Finding { return e.examineLocked(ctx, key, fix, look) },
		func(key string) []backends.Finding {
			return unexamined(key, errors.New("its checks did not end in time"))
		})...)
}

func unexamined(key string, why error) []backends.Finding {
	return []backends.Finding{{
		Check: busyCheck, Subject: key, Severity: backends.Warning, Problem: "it was not examined: " + why.Error(),
		Remedy: "try again; if it lasts, look for a call or a tool that is stuck on this volume",
	}}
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
	if errors.Is(err, errLocked) {
		return unexamined(key, err)
	}
	return append(findings, backends.Trouble("records", key, err, diskRemedy)...)
}

func (h *held) examineRecords(ctx context.Context, found traces, mounts map[string]*mountinfo.Info) []backends.Finding {
	uses, err := h.uses(h.key)
	findings := backends.Trouble("records", h.key, err, diskRemedy)
	isStale := h.countState(found.targets) > len(uses)
	var mounted []use
	for _, u := range uses {
		switch {
		case u.doubt != nil:
			findings = append(findings, backends.Trouble("records", h.path(recordsDir, h.key, u.id), u.doubt, "unmount the volume's directories, or remove the record if nothing is mounted")...)
		case u.mounted:
			mounted = append(mounted, u)
		case !u.Ephemeral:
			isStale = true
		case u.podIsGone():
			findings = append(findings, backends.Finding{
				Check: "records", Subject: u.Volume, Severity: backends.Warning,
				Problem: "this ephemeral volume's pod is gone", Remedy: "run `stowage gc`, which removes it with its data",
			})
		}
	}
	findings = append(findings, h.examineMounts(ctx, mounted, mounts)...)
	if isStale {
		findings = append(findings, backends.Finding{
			Check: "records", Subject: h.key, Severity: backends.Fault,
			Problem: "a killed call or a vanished mount has left records, and perhaps a device", Remedy: "run `stowage gc`",
			Fix: func(ctx context.Context) error { return h.collect(ctx, traces{targets: found.targets}) },
		})
	}
	return findings
}

func (e *Engine) examineDebris(ctx context.Context) (findings []backends.Finding) {
	sweeper, ok := e.backend.(backends.Cleaner)
	if !ok {
		return nil
	}
	keys, _ := sweeper.Debris(ctx) // List has told of storage that does not answer
	for _, key := range keys {
		findings = append(findings, backends.Finding{
			Check: "debris", Subject: key, Severity: backends.Warning,
			Problem: "a creation, copy or deletion is under way, or was cut short", Remedy: "run `stowage gc`, which removes what is left of it, or says what stops that",
		})
	}
	return findings
}

func (e *Engine) examineSpace(ctx context.Context) []backends.Finding {
	space, err := e.Space(ctx)
	if exists(e.path(reserveDir)) && !exists(e.reservePath(0)) && space == nil {
		return backends.Trouble("space", e.pool.Dir(), errors.New("its disk is full, and mounts are using up the pool's reserve"), "free some space there")
	}
	if space == nil || err != nil || space.Free >= space.Total/lowSpaceShare {
		return backends.Trouble("space", e.pool.Dir(), err, diskRemedy)
	}
	low := backends.Finding{
		Check: "space", Subject: e.pool.Dir(), Severity: backends.Warning,
		Problem: fmt.Sprintf("the pool has %s of %s left to give", backends.FormatSize(space.Free), backends.FormatSize(space.Total)),
		Remedy:  "remove volumes or snapshots that are not needed, or enlarge the disk",
	}
	if space.Free < backends.MiB {
		low.Severity = backends.Fault
	}
	return []backends.Finding{low}
}

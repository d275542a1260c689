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
	// Free space or inodes count as low below the total divided by lowSpaceDivisor.
	lowSpaceDivisor = 20

	diskRemedy     = "check the pool's directory, and the disk that holds it"
	storageRemedy  = "check the storage, and the pool's settings and credentials"
	identityRemedy = "bring back the pool's own storage; only `stowage install --new-storage` accepts other storage"

	// busyCheck names the finding for a volume that could not be checked, as when its lock was not free within
	// maxLockTimeout.
	busyCheck      = "busy"
	maxLockTimeout = 5 * time.Second
)

// Examine runs the checks of `stowage doctor`, and returns what is wrong with the pool on this node. If fix is set, it
// also makes the repairs that are always safe, and gives the findings that they clear the severity Fixed.
func (e *Engine) Examine(ctx context.Context, fix bool) []backends.Finding {
	var findings []backends.Finding
	if e.pool.Kind.Block {
		findings = slices.Concat(
			host.NeedTools(backends.Fault, "mkfs.ext4", "e2fsck", "resize2fs", "blkid"), host.NeedModule(backends.Fault, "ext4"),
			host.NeedTools(backends.Warning, "mkfs.xfs", "xfs_growfs"), host.NeedModule(backends.Warning, "xfs"))
	}
	if checker, ok := e.backend.(backends.NodeChecker); ok {
		findings = append(findings, checker.ExamineNode(ctx)...)
	}
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		return append(findings, backends.Trouble("identity", e.pool.Dir(), err, identityRemedy)...)
	}
	if unwritable := e.diagnoseDisk(ctx); unwritable != nil {
		return append(findings, unwritable...) // the other checks need to create locks
	}
	quick := *e
	quick.lockTimeout = min(maxLockTimeout, e.pool.Timeout/4)
	// The node's own checks come first, because an unresponsive server may use up all of the time.
	findings = slices.Concat(findings, quick.diagnoseNode(ctx, fix), quick.diagnoseStorage(ctx, fix))
	seen := map[[2]string]bool{}
	return slices.DeleteFunc(findings, func(f backends.Finding) bool {
		// Report a locked volume once, though several checks may have found it so.
		id := [2]string{f.Check, f.Subject}
		isRepeat := f.Check == busyCheck && seen[id]
		seen[id] = true
		return isRepeat
	})
}

// diagnoseDisk reports a pool whose own disk is read-only, shut down or frozen.
func (e *Engine) diagnoseDisk(ctx context.Context) []backends.Finding {
	if findings := e.diagnoseWritable(); findings != nil || host.CheckDir(e.pool.Dir()) != nil {
		return findings
	}
	if frozen, _ := blockfs.IsFrozen(ctx, e.pool.Dir()); frozen {
		return backends.Trouble("disk", e.pool.Dir(), errors.New("it is frozen or stuck, so calls run into their deadline"), "thaw it with `fsfreeze -u`, or see dmesg")
	}
	return nil
}

// diagnoseNode checks this node's records and mounts, without asking the storage.
func (e *Engine) diagnoseNode(ctx context.Context, fix bool) []backends.Finding {
	ctx, cancel := withFractionOfTimeLeft(ctx, 2)
	defer cancel()
	found, err := e.scanNode()
	maps.DeleteFunc(found, func(key string, _ scanResult) bool { return e.hasLongCall(key) })
	mounts, mountsErr := mountsByDir()
	return slices.Concat(
		backends.Trouble("records", e.pool.Dir(), err, diskRemedy), backends.Trouble("mounts", e.pool.Dir(), mountsErr, "mount /proc"),
		e.diagnoseEach(ctx, slices.Sorted(maps.Keys(found)), fix, func(ctx context.Context, lv *lockedVolume) []backends.Finding {
			return lv.diagnoseRecords(ctx, found[lv.key], mounts)
		}),
		e.diagnoseClients(ctx))
}

// diagnoseStorage lists the storage, and checks each volume, the leftovers and the free space.
func (e *Engine) diagnoseStorage(ctx context.Context, fix bool) (findings []backends.Finding) {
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
	if errors.As(err, new(wrongStorageError)) {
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
	return slices.Concat(findings, e.diagnoseEach(ctx, slices.Sorted(maps.Keys(byKey)), fix, func(ctx context.Context, lv *lockedVolume) []backends.Finding {
		return lv.diagnoseVolume(ctx, byKey[lv.key])
	}), e.diagnoseLeftovers(ctx), e.diagnoseSpace(ctx))
}

func (e *Engine) diagnoseEach(ctx context.Context, keys []string, fix bool, diagnose func(context.Context, *lockedVolume) []backends.Finding) []backends.Finding {
	return slices.Concat(forEach(ctx, keys,
		func(key string) []backends.Finding { return e.diagnoseLocked(ctx, key, fix, diagnose) },
		func(key string) []backends.Finding {
			return uncheckedFinding(key, errors.New("its checks did not end in time"))
		})...)
}

func uncheckedFinding(key string, why error) []backends.Finding {
	return []backends.Finding{{
		Check: busyCheck, Subject: key, Severity: backends.Warning, Problem: "it was not checked: " + why.Error(),
		Remedy: "try again; if it lasts, look for a call or a tool that is stuck on this volume",
	}}
}

// diagnoseLocked runs diagnose, and any repairs, under the volume's lock. Without the lock, the files of a call in
// progress would look like the leftovers of a killed one.
func (e *Engine) diagnoseLocked(ctx context.Context, key string, fix bool, diagnose func(context.Context, *lockedVolume) []backends.Finding) (findings []backends.Finding) {
	err := e.withLock(ctx, key, func(ctx context.Context, lv *lockedVolume) error {
		lv.keepEphemeral = true
		findings = diagnose(ctx, lv)
		for i, f := range findings {
			if !fix || f.Fix == nil {
				continue
			}
			same := func(other backends.Finding) bool { return other.Check == f.Check && other.Subject == f.Subject }
			if err := f.Fix(ctx); err != nil {
				findings[i].Problem += "; the repair failed: " + err.Error()
			} else if !slices.ContainsFunc(diagnose(ctx, lv), same) {
				findings[i].Severity = backends.Fixed
			}
		}
		return nil
	})
	if errors.Is(err, errLocked) {
		return uncheckedFinding(key, err)
	}
	return append(findings, backends.Trouble("records", key, err, diskRemedy)...)
}

// diagnoseRecords compares a volume's records with what the kernel has mounted.
func (lv *lockedVolume) diagnoseRecords(ctx context.Context, found scanResult, mounts map[string]*mountinfo.Info) []backends.Finding {
	refs, err := lv.mountRefs(lv.key)
	findings := backends.Trouble("records", lv.key, err, diskRemedy)
	isStale := lv.countState(found.targets) > len(refs)
	var mounted []mountRef
	for _, ref := range refs {
		switch {
		case ref.statusErr != nil:
			findings = append(findings, backends.Trouble("records", lv.path(recordsDir, lv.key, ref.id), ref.statusErr, "unmount the volume's directories, or remove the record if nothing is mounted")...)
		case ref.mounted:
			mounted = append(mounted, ref)
		case !ref.Ephemeral:
			isStale = true
		case ref.podIsGone():
			findings = append(findings, backends.Finding{
				Check: "records", Subject: ref.Volume, Severity: backends.Warning,
				Problem: "this ephemeral volume's pod is gone", Remedy: "run `stowage gc`, which removes it with its data",
			})
		}
	}
	findings = append(findings, lv.diagnoseMounts(ctx, mounted, mounts)...)
	if isStale {
		findings = append(findings, backends.Finding{
			Check: "records", Subject: lv.key, Severity: backends.Fault,
			Problem: "a killed call or a vanished mount has left records, and perhaps a device", Remedy: "run `stowage gc`",
			Fix: func(ctx context.Context) error { return lv.collectGarbage(ctx, scanResult{targets: found.targets}) },
		})
	}
	return findings
}

func (e *Engine) diagnoseLeftovers(ctx context.Context) (findings []backends.Finding) {
	cleaner, ok := e.backend.(backends.Cleaner)
	if !ok {
		return nil
	}
	keys, _ := cleaner.Debris(ctx) // diagnoseStorage has already reported unreachable storage
	for _, key := range keys {
		findings = append(findings, backends.Finding{
			Check: "debris", Subject: key, Severity: backends.Warning,
			Problem: "a creation, copy or deletion is under way, or was interrupted", Remedy: "run `stowage gc`, which removes what is left of it, or says what stops that",
		})
	}
	return findings
}

func (e *Engine) diagnoseSpace(ctx context.Context) []backends.Finding {
	space, err := e.space(ctx, false) // Examine has found the disk writable
	if host.MayExist(e.path(reserveDir)) && !host.MayExist(e.reservePath(0)) && space == nil {
		return backends.Trouble("space", e.pool.Dir(), errors.New("its disk is full, and mounts are using up the pool's reserve"), "free some space there")
	}
	if space == nil || err != nil || space.Free >= space.Total/lowSpaceDivisor {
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

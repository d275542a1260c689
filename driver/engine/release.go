package engine

import (
	"context"
	"errors"
	"log"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// release frees everything that the volume has on this node and that no mount needs: the work mount, the records of
// mounts that have ended and, if no mount is left, the open device and the marks. It returns the mounts that remain.
// Rolling back a failed call, Unmount and GC all come down to this function.
//
// It must work on a full or read-only pool, or pods could not stop. So a failure to remove a file is only logged and
// kept in cleanupErr. A stale record is harmless, because it says only that a mount may exist.
func (lv *lockedVolume) release(ctx context.Context) (remaining []mountRef, err error) {
	staging := lv.path(stagingDir, lv.key)
	wasStaged := host.CheckDir(lv.path(stagingDir)) == nil
	if wasStaged {
		// Unmount before any stat of the directory, which would hang if the volume's server is dead.
		if err := lv.unmount(ctx, staging); err != nil {
			return nil, err
		}
		wasStaged = host.MayExist(staging)
	}
	refs, err := lv.mountRefs(lv.key)
	if err != nil {
		return nil, err
	}
	var ended []mountRef
	for _, ref := range refs {
		if ref.Job && !ref.mounted {
			// A process that the dead job started may still be using its mount, and then the unmount fails.
			ref.statusErr = lv.unmountJob(ctx, ref.Dir)
			ref.mounted = ref.statusErr != nil
		}
		if ref.mounted && ref.id != lv.unmountedTarget {
			remaining = append(remaining, ref)
		} else {
			ended = append(ended, ref)
			_ = ref.removeBindFile() // removeEndedMount tries again
		}
	}
	if len(remaining) == 0 && (wasStaged || len(ended) > 0 || lv.hasMark(holderMark)) {
		if err := lv.close(ctx); err != nil {
			return nil, err
		}
	}

	leftovers := []error{lv.cleanIfDirty(ctx), lv.releaseInlineSpace()}
	if len(remaining) == 0 {
		leftovers = append(leftovers, lv.clearMarks(readOnlyMark, growthErrorMark, growthReportedMark, slowCopyMark, longCallMark, holderMark, holderTempMark))
	}
	if wasStaged {
		leftovers = append(leftovers, os.Remove(staging))
	}
	for _, ref := range ended {
		leftovers = append(leftovers, lv.removeEndedMount(ctx, ref, remaining))
	}
	if lv.cleanupErr = errors.Join(leftovers...); lv.cleanupErr != nil {
		log.Printf("left for gc: %s: %v", lv.key, lv.cleanupErr)
	}
	return remaining, nil
}

// close has the backend close a volume that has no mounts left.
func (lv *lockedVolume) close(ctx context.Context) error {
	if err := lv.releaseHolder(ctx); err != nil {
		return err
	}
	if err := lv.makeDeviceWritable(); err != nil {
		return err
	}
	return lv.backend.Close(ctx, lv.key)
}

// removeEndedMount removes the record of a mount that has ended. If that was the last mount of an ephemeral volume, it
// deletes the volume first.
func (lv *lockedVolume) removeEndedMount(ctx context.Context, ref mountRef, remaining []mountRef) error {
	switch {
	case ref.Volume == "" && !host.IsUnreadable(ref.statusErr):
		// Keep a record that failed to be read this time. It may be the only evidence that the volume is ephemeral.
		return ref.statusErr
	case ref.Ephemeral && len(remaining) == 0:
		if gone, err := lv.deleteEphemeral(ctx, ref); !gone {
			return err
		}
	case ref.Ephemeral && !slices.ContainsFunc(remaining, func(other mountRef) bool { return !other.Job }):
		return nil // keep the record, so that the volume is deleted when the job ends
	}
	if err := ref.removeBindFile(); err != nil {
		return err
	}
	return lv.removeRecord(ref.id)
}

// deleteEphemeral deletes an ephemeral volume, unless it has been used and its pod may mount it again. That is the case
// after a reboot, when the mount is gone but the pod and its directory are not.
func (lv *lockedVolume) deleteEphemeral(ctx context.Context, ref mountRef) (gone bool, err error) {
	if lv.keepEphemeral {
		return false, nil
	}
	if ref.id != lv.unmountedTarget && !ref.podIsGone() {
		v, err := lv.backend.Lookup(ctx, lv.key)
		if v.Labels.Mounted || err != nil && !errors.Is(err, backends.ErrNotFound) {
			return false, err
		}
	}
	err = lv.delete(ctx)
	return err == nil, err
}

// requireUnused releases the volume, and returns ErrInUse if it is still mounted.
func (lv *lockedVolume) requireUnused(ctx context.Context) error {
	remaining, err := lv.release(ctx)
	if len(remaining) > 0 {
		return remaining[0].errInUse()
	}
	return err
}

// Unmount undoes Mount or Stage. With a volume's last mount it also closes the volume on this node. It succeeds if
// nothing is mounted at dir.
func (e *Engine) Unmount(ctx context.Context, dir string) error {
	dir, err := resolveTarget(dir)
	if err != nil {
		return err
	}
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		// The records are on the missing disk, so there is no way to tell whose mount this is. Unmount it anyway,
		// because the pod must be able to stop.
		return host.Unmount(dir)
	}
	id := targetID(dir)
	key, err := e.keyAtTarget(id)
	if err != nil {
		log.Printf("unmounting %s without its record: %v", dir, err)
	}
	if key == "" {
		return unmountUnrecorded(dir)
	}
	return e.withLock(ctx, key, func(ctx context.Context, lv *lockedVolume) error {
		if owner, err := lv.keyAtTarget(id); owner != key {
			return err // another call has unmounted it meanwhile
		}
		if err := lv.checkUnstage(id); err != nil {
			return err
		}
		lv.thawUnlessInUse(ctx, dir) // that is impossible after the unmount
		if err := lv.unmount(ctx, dir); err != nil {
			return err
		}
		lv.unmountedTarget = id
		_, err := lv.release(ctx)
		if errors.Is(err, backends.ErrInUse) && isKubeletDir(dir) {
			// Containers may keep copies of the mount until its directory is removed, and the kubelet removes the
			// directory only after this call succeeds. So drop those copies here, and try again.
			if err := host.DropMountCopies(dir); err != nil {
				log.Printf("other mount namespaces may keep %s: %v", dir, err)
			}
			_, err = lv.release(ctx)
		}
		if errors.Is(err, unix.EROFS) || host.IsUnreadable(err) {
			log.Printf("left for gc: %s: %v", key, err) // a retry cannot repair the pool's files, and the pod must stop
		} else if err != nil {
			return err
		}
		lv.removeDanglingTarget(id)
		return nil
	})
}

// unmount unmounts dir. It blocks in the kernel until the volume's data has been written.
func (lv *lockedVolume) unmount(ctx context.Context, dir string) error {
	return lv.withIOAbort(ctx, func() error { return host.Unmount(dir) })
}

// withIOAbort runs a step that waits for the volume's writes. On a node that has been fenced those never finish, so
// while the step lasts, a Fencer is asked at intervals to abort them.
func (lv *lockedVolume) withIOAbort(ctx context.Context, step func() error) error {
	const interval = 2 * time.Second
	if fencer, ok := lv.backend.(backends.Fencer); ok {
		ctx, done := context.WithCancel(ctx)
		defer done()
		go func() {
			for {
				select {
				case <-ctx.Done():
					return
				case <-time.After(interval):
					_ = fencer.Unstick(ctx, lv.key) // the next round tries again
				}
			}
		}()
	}
	return step()
}

// checkUnstage refuses to remove the mount that Stage made while pods still have the volume mounted.
func (lv *lockedVolume) checkUnstage(id string) error {
	var own record
	_ = host.ReadDocument(lv.path(recordsDir, lv.key, id), &own) // a damaged record must not prevent the unmount
	if !own.Staged {
		return nil
	}
	refs, err := lv.mountRefs(lv.key)
	for _, ref := range refs {
		if ref.mounted && !ref.Staged && !ref.Job && ref.statusErr == nil {
			return ref.errInUse()
		}
	}
	return err
}

// removeDanglingTarget removes a target's link if it has no record, as happens when a call is killed between creating
// the two.
func (lv *lockedVolume) removeDanglingTarget(id string) {
	if !host.MayExist(lv.path(recordsDir, lv.key, id)) {
		_ = lv.removeRecord(id) // gc tries again
	}
}

// unmountUnrecorded handles a directory that has no record. It unmounts one of the kubelet's, so that a pod can stop
// though the records are lost. It refuses any other, which may not be ours.
func unmountUnrecorded(dir string) error {
	if mounted, err := host.IsMountPoint(dir); !mounted {
		return err
	}
	if !isKubeletDir(dir) {
		return backends.ErrConflict.Errorf("this pool did not mount %s; name its pool with --pool, or use umount", dir)
	}
	return host.Unmount(dir)
}

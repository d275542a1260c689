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

// release gives up all that the volume holds on this node and no mount needs,
// and returns the uses that remain. Rollback, Unmount and GC are all this.
//
// It must work on a full or read-only pool, or pods could not stop. So a record
// that cannot be removed is only logged: it claims no more than "may exist".
func (h *held) release(ctx context.Context) (remaining []use, err error) {
	staging := h.path(stagingDir, h.key)
	wasStaged := host.CheckDir(h.path(stagingDir)) == nil
	if wasStaged {
		// Before any look at it, which would hang if its server is dead.
		if err := h.unmount(ctx, staging); err != nil {
			return nil, err
		}
		wasStaged = exists(staging)
	}
	uses, err := h.uses(h.key)
	if err != nil {
		return nil, err
	}
	var ended []use
	for _, u := range uses {
		if u.Job && !u.mounted {
			// What a dead job has started may still be using its mount.
			u.doubt = h.unmountJob(ctx, u.Dir)
			u.mounted = u.doubt != nil
		}
		if u.mounted && u.id != h.unmounted {
			remaining = append(remaining, u)
		} else {
			ended = append(ended, u)
			_ = u.removeFile() // endUse tries again
		}
	}
	if len(remaining) == 0 && (wasStaged || len(ended) > 0 || h.hasMark(holderMark)) {
		if err := h.close(ctx); err != nil {
			return nil, err
		}
	}

	leftovers := []error{h.sweepAbandoned(ctx), h.cancelReservation()}
	if len(remaining) == 0 {
		leftovers = append(leftovers, h.clearMarks(readOnlyMark, growthMark, reportedMark, slowCopyMark, longCallMark, holderMark, holderDraft))
	}
	if wasStaged {
		leftovers = append(leftovers, os.Remove(staging))
	}
	for _, u := range ended {
		leftovers = append(leftovers, h.endUse(ctx, u, remaining))
	}
	if h.leftover = errors.Join(leftovers...); h.leftover != nil {
		log.Printf("left for gc: %s: %v", h.key, h.leftover)
	}
	return remaining, nil
}

// close is for a volume that has no mounts left.
func (h *held) close(ctx context.Context) error {
	if err := h.releaseHolder(ctx); err != nil {
		return err
	}
	if err := h.unprotectDevice(); err != nil {
		return err
	}
	return h.backend.Close(ctx, h.key)
}

// endUse removes the record of a mount that has ended, and an ephemeral volume with its last one.
func (h *held) endUse(ctx context.Context, u use, remaining []use) error {
	switch {
	case u.Volume == "" && !host.IsUnreadable(u.doubt):
		// The record may be read another time, and may be all that says that the volume is ephemeral.
		return u.doubt
	case u.Ephemeral && len(remaining) == 0:
		if gone, err := h.discardEphemeral(ctx, u); !gone {
			return err
		}
	case u.Ephemeral && !slices.ContainsFunc(remaining, func(other use) bool { return !other.Job }):
		return nil // the record has it removed after the job
	}
	if err := u.removeFile(); err != nil {
		return err
	}
	return h.removeRecord(u.id)
}

// discardEphemeral deletes an ephemeral volume, unless its pod may come back to
// it: after a reboot the mount is gone, but the pod and its directory are not.
func (h *held) discardEphemeral(ctx context.Context, u use) (gone bool, err error) {
	if h.keepsData {
		return false, nil
	}
	if u.id != h.unmounted && !u.podIsGone() {
		v, err := h.backend.Lookup(ctx, h.key)
		if v.Labels.Mounted || err != nil && !errors.Is(err, backends.ErrNotFound) {
			return false, err
		}
	}
	err = h.delete(ctx)
	return err == nil, err
}

// requireUnused releases the volume, and returns ErrInUse if it is still mounted.
func (h *held) requireUnused(ctx context.Context) error {
	remaining, err := h.release(ctx)
	if len(remaining) > 0 {
		return remaining[0].inUse()
	}
	return err
}

// Unmount undoes Mount or Stage. After a volume's last mount it undoes all
// that the first one set up. A directory with nothing on it is success.
func (e *Engine) Unmount(ctx context.Context, dir string) error {
	dir, err := resolve(dir)
	if err != nil {
		return err
	}
	if _, err := e.checkDisk(ctx); err != nil {
		// The records are out of reach, so nothing says whose mount this is. The pod must still stop.
		return host.Unmount(dir)
	}
	id := targetID(dir)
	key, err := e.holderOf(id)
	if err != nil {
		log.Printf("unmounting %s without its record: %v", dir, err)
	}
	if key == "" {
		return unmountUnrecorded(dir)
	}
	return e.locked(ctx, key, func(ctx context.Context, h *held) error {
		if holder, err := h.holderOf(id); holder != key {
			return err // another call has unmounted it meanwhile
		}
		if err := h.checkUnstage(id); err != nil {
			return err
		}
		h.thawIfAbandoned(ctx, dir) // once it is unmounted, nothing could
		if err := h.unmount(ctx, dir); err != nil {
			return err
		}
		h.unmounted = id
		_, err := h.release(ctx)
		if errors.Is(err, backends.ErrInUse) && isKubeletDir(dir) {
			// The kubelet removes the directory only after a success, and until then containers may keep copies of its mount.
			if err := host.DropMountCopies(dir); err != nil {
				log.Printf("other mount namespaces may keep %s: %v", dir, err)
			}
			_, err = h.release(ctx)
		}
		if errors.Is(err, unix.EROFS) || host.IsUnreadable(err) {
			log.Printf("left for gc: %s: %v", key, err) // no retry mends the pool's files, and the pod must stop
		} else if err != nil {
			return err
		}
		h.dropDanglingTarget(id)
		return nil
	})
}

// unmount blocks in the kernel until the volume's data is written.
func (h *held) unmount(ctx context.Context, dir string) error {
	return h.unsticking(ctx, func() error { return host.Unmount(dir) })
}

// unsticking runs a step that waits for the volume's writes, which on a node that has been cut off may never end.
func (h *held) unsticking(ctx context.Context, step func() error) error {
	const tooLong = 2 * time.Second
	if fencer, ok := h.backend.(backends.Fencer); ok {
		ctx, done := context.WithCancel(ctx)
		defer done()
		go func() {
			for {
				select {
				case <-ctx.Done():
					return
				case <-time.After(tooLong):
					_ = fencer.Unstick(ctx, h.key) // the next round tries again
				}
			}
		}()
	}
	return step()
}

// checkUnstage refuses to remove a staging mount from under the volume's pods.
func (h *held) checkUnstage(id string) error {
	var own record
	_ = host.ReadDocument(h.path(recordsDir, h.key, id), &own) // a damaged record must not keep a mount
	if !own.Staged {
		return nil
	}
	uses, err := h.uses(h.key)
	for _, u := range uses {
		if u.mounted && !u.Staged && !u.Job && u.doubt == nil {
			return u.inUse()
		}
	}
	return err
}

// dropDanglingTarget removes the link of a call that died before its record.
func (h *held) dropDanglingTarget(id string) {
	if !exists(h.path(recordsDir, h.key, id)) {
		_ = h.removeRecord(id) // gc tries again
	}
}

// unmountUnrecorded lets a pod stop though the records are lost. Any other
// mount is not ours to remove.
func unmountUnrecorded(dir string) error {
	if mounted, err := host.IsMountPoint(dir); !mounted {
		return err
	}
	if !isKubeletDir(dir) {
		return backends.ErrConflict.Errorf("this pool did not mount %s; name its pool with --pool, or use umount", dir)
	}
	return host.Unmount(dir)
}

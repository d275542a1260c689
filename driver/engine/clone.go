package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/blockfs"
)

// origin returns the full name of the volume or snapshot that a request asks to copy, or "" if there is none.
func (r Request) origin() (string, error) {
	switch {
	case r.FromSnapshot != "" && r.FromVolume != "":
		return "", backends.ErrInvalid.Errorf("a volume has one source; remove fromSnapshot or fromVolume")
	case r.FromSnapshot != "":
		return snapshotPrefix + r.FromSnapshot, CheckName(r.FromSnapshot)
	case r.FromVolume != "":
		return r.FromVolume, checkFullName(r.FromVolume)
	}
	return "", nil
}

// releaseCloneSource releases the source of a copy. An earlier call may have been killed after making the copy but with
// the source still open. Its retry finds the copy finished, and would not otherwise touch the source.
func (e *Engine) releaseCloneSource(ctx context.Context, origin string) error {
	if origin == "" {
		return nil
	}
	return e.withLockAndRelease(ctx, e.keyOf(origin), func(context.Context, *lockedVolume) error { return nil })
}

// clone creates the locked volume as a copy of s.Labels.Origin. It holds the source's lock throughout, and starts again
// if another node changes the source meanwhile.
func (lv *lockedVolume) clone(ctx context.Context, s backends.Spec, progress func(done, total int64)) (v backends.Volume, err error) {
	cloner, ok := lv.backend.(backends.Cloner)
	if !ok {
		return v, backends.ErrInvalid.Errorf("the backend %s has no snapshots or clones; copy the files instead", lv.pool.Kind.Name)
	}
	// Check that the source exists before locking it. Otherwise two new volumes that name each other as source would
	// deadlock.
	if _, err := lv.lookup(ctx, s.Labels.Origin); err != nil {
		return v, err
	}
	const attempts = 3
	for range attempts {
		err = lv.withLockAndRelease(ctx, lv.keyOf(s.Labels.Origin), func(ctx context.Context, source *lockedVolume) error {
			src, err := source.lookup(ctx, s.Labels.Origin)
			if err != nil {
				return err
			}
			return source.withCloneSource(ctx, src, func(from backends.CloneSource) error {
				spec, err := cloneSpec(s, from.Volume, lv.pool.Kind.Block)
				if err != nil {
					return err
				}
				if err := lv.reserveInlineSpace(ctx, spec.Labels.Name, spec.Size); err != nil {
					return err
				}
				from.Progress, from.Hold = progress, source.holdAndCheckLabels(ctx, from)
				// Unused is deprecated, but a backend written for the first release may still call it.
				from.Unused = func() ([]backends.Extent, error) { return nil, nil }
				v, err = lv.addVolume(ctx, func() (backends.Volume, error) { return cloner.Clone(ctx, from, spec) })
				return err
			})
		})
		if !errors.Is(err, errSourceChanged) {
			break
		}
	}
	return v, err
}

var errSourceChanged = errors.New("another node changed the source while it was being copied")

// holdAndCheckLabels wraps from.Hold so that it looks the source up again after the capture. It fails if another node
// has changed the source's labels or size, because the copy's labels would then not describe its data.
func (lv *lockedVolume) holdAndCheckLabels(ctx context.Context, from backends.CloneSource) func(capture func() error) error {
	return func(capture func() error) error {
		holdErr := from.Hold(capture)
		if holdErr != nil && !errors.Is(holdErr, backends.ErrWritten) || lv.pool.Kind.Reach == backends.OwnNode || from.Existing != "" {
			return holdErr
		}
		now, err := lv.backend.Lookup(ctx, lv.key)
		if err == nil && (now.Labels != from.Labels || now.Size != from.Size) {
			return backends.ErrUnavailable.Errorf("%w; try again", errSourceChanged)
		}
		return cmp.Or(err, holdErr)
	}
}

// cloneSpec completes the spec of a copy with the labels of its source, and refuses a spec that conflicts with them.
func cloneSpec(s backends.Spec, src backends.Volume, isDevice bool) (backends.Spec, error) {
	has, l := src.Labels, &s.Labels
	s.Size = cmp.Or(s.Size, src.Size)
	if l.IsBlock() && isDevice && has.FSType == "" {
		has.FSType = backends.RawBlock // a pre-provisioned volume has no label for its mode
	}
	if err := has.CheckVolumeMode(l.IsBlock()); err != nil && !s.Snapshot {
		return s, err
	}
	switch {
	case s.Size < src.Size:
		return s, backends.ErrInvalid.Errorf("a copy cannot be smaller than %q, which has %s; ask for that or more", has.Name, backends.FormatSize(src.Size))
	case l.FSType != "" && has.FSType != "" && l.FSType != has.FSType:
		return s, backends.ErrInvalid.Errorf("%q holds %s, and so would its copy; ask for that, or for no fsType", has.Name, has.FSType)
	case s.ManyNodes && src.OneNode:
		return s, backends.ErrInvalid.Errorf("%q serves one node at a time, and so would its copy; ask for ReadWriteOnce", has.Name)
	case has.Setup == backends.Formatting:
		return s, backends.ErrConflict.Errorf("%q is half formatted; mount it once, and try again", has.Name)
	}
	l.FSType, l.FSID, l.Setup, l.Mounted, l.Resizing = has.FSType, has.FSID, has.Setup, has.Mounted, has.Resizing
	l.BytesPerInode, l.Lineage = has.BytesPerInode, has.Lineage
	if s.Snapshot {
		l.Claim = has.Claim
	}
	l.Mode, l.Owner = cmp.Or(l.Mode, has.Mode), cmp.Or(l.Owner, has.Owner)
	l.Growing = !has.IsBlock() && (has.Growing || isDevice && s.Size > src.Size)
	l.Copied = time.Now().Unix()
	return s, checkInitState(has)
}

// withCloneSource prepares a volume to be copied and passes it to op. It writes nothing to the volume.
//
// A device that is mounted on this node is frozen during the capture. A backend without devices is responsible for its
// own consistency. A device that another node has mounted gives a crash-consistent copy.
func (lv *lockedVolume) withCloneSource(ctx context.Context, v backends.Volume, op func(backends.CloneSource) error) error {
	remaining, err := lv.release(ctx)
	if err != nil {
		return err
	}
	// A node-local volume is always opened and checked, because it may be mounted in a container or by hand, with no
	// record.
	isIdleHere := len(remaining) == 0 && lv.pool.Kind.Reach != backends.OwnNode
	if !lv.pool.Kind.Block || isIdleHere || isSnapshot(v.Labels.Name) {
		return op(backends.CloneSource{Volume: v, Hold: func(capture func() error) error { return flushAndCapture(remaining, capture) }})
	}
	return lv.withOpen(ctx, v, func(ctx context.Context, w *workMount) error {
		if w.volume.Labels.IsBlock() {
			return w.withRawBlockCloneSource(op)
		}
		// An exclusive open fails if the device is mounted, and otherwise keeps anyone from mounting it.
		exclusive, err := os.OpenFile(w.device.Name(), os.O_RDONLY|unix.O_EXCL, 0)
		if errors.Is(err, unix.EBUSY) {
			return w.withMountedCloneSource(ctx, op)
		} else if err != nil {
			return err
		}
		defer exclusive.Close()
		if err := exclusive.Sync(); err != nil {
			return err
		}
		return op(backends.CloneSource{Volume: w.volume, Hold: func(capture func() error) error { return capture() }})
	})
}

// withMountedCloneSource is withCloneSource for a device that is mounted. It mounts the filesystem once more, at the
// work mount, in order to freeze it from there.
func (w *workMount) withMountedCloneSource(ctx context.Context, op func(backends.CloneSource) error) error {
	from := backends.CloneSource{Volume: w.volume, HoldLimit: w.freezeLimit(), Hold: func(capture func() error) error { return w.whileFrozen(ctx, capture) }}
	w.mountedElsewhere = true
	if err := cmp.Or(w.checkFreezeBackoff(), w.checkFilesystem()); err != nil {
		return err
	}
	if err := w.mountSource(true); err != nil {
		return err
	}
	if err := blockfs.CheckRunning(w.dir); err != nil {
		return backends.ErrUnavailable.Errorf("volume %q cannot be copied while it is mounted: %w; stop its pods first", w.volume.Labels.Name, err)
	}
	if err := host.Flush(w.dir); err != nil {
		return err
	}
	return op(from)
}

// flushAndCapture flushes the volume's filesystem and then runs capture. All of the mounts share one filesystem, so
// flushing the first visible one is enough.
func flushAndCapture(refs []mountRef, capture func() error) error {
	for _, ref := range refs {
		if visible, _ := host.IsMountPoint(ref.Dir); visible {
			if err := host.Flush(ref.Dir); err != nil {
				return err
			}
			break
		}
	}
	return capture()
}

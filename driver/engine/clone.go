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

// origin returns the full name of what a request is to copy, if anything.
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

// releaseOrigin is for the repeat of a call that was killed with its copy made, and the origin still open.
func (e *Engine) releaseOrigin(ctx context.Context, origin string) error {
	if origin == "" {
		return nil
	}
	return e.change(ctx, e.keyOf(origin), func(context.Context, *held) error { return nil })
}

// clone makes the held volume as a copy of s.Labels.Origin.
func (h *held) clone(ctx context.Context, s backends.Spec, progress func(done, total int64)) (v backends.Volume, err error) {
	cloner, ok := h.backend.(backends.Cloner)
	if !ok {
		return v, backends.ErrInvalid.Errorf("the backend %s has no snapshots or clones; copy the files instead", h.pool.Kind.Name)
	}
	// Before its lock: a call that holds that for a volume yet to be made may be waiting for ours.
	if _, err := h.lookup(ctx, s.Labels.Origin); err != nil {
		return v, err
	}
	const attempts = 3
	for range attempts {
		err = h.change(ctx, h.keyOf(s.Labels.Origin), func(ctx context.Context, source *held) error {
			original, err := source.lookup(ctx, s.Labels.Origin)
			if err != nil {
				return err
			}
			return source.withOriginal(ctx, original, func(from backends.CloneSource) error {
				spec, err := inherit(s, from.Volume, h.pool.Kind.Block)
				if err != nil {
					return err
				}
				if err := h.reserve(ctx, spec.Labels.Name, spec.Size); err != nil {
					return err
				}
				from.Progress, from.Hold = progress, source.unlessRelabelled(ctx, from)
				from.Unused = func() ([]backends.Extent, error) { return nil, nil } // a released backend may call it
				v, err = h.add(ctx, func() (backends.Volume, error) { return cloner.Clone(ctx, from, spec) })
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

// unlessRelabelled returns a Hold that fails if the labels which the copy inherits no longer describe what was captured.
func (h *held) unlessRelabelled(ctx context.Context, from backends.CloneSource) func(capture func() error) error {
	return func(capture func() error) error {
		holdErr := from.Hold(capture)
		if holdErr != nil && !errors.Is(holdErr, backends.ErrWritten) || h.pool.Kind.Reach == backends.OwnNode || from.Existing != "" {
			return holdErr
		}
		now, err := h.backend.Lookup(ctx, h.key)
		if err == nil && (now.Labels != from.Labels || now.Size != from.Size) {
			return backends.ErrUnavailable.Errorf("%w; try again", errSourceChanged)
		}
		return cmp.Or(err, holdErr)
	}
}

// inherit completes a copy's spec from its original.
func inherit(s backends.Spec, original backends.Volume, isDevice bool) (backends.Spec, error) {
	has, l := original.Labels, &s.Labels
	s.Size = cmp.Or(s.Size, original.Size)
	if l.IsBlock() && isDevice && has.FSType == "" {
		has.FSType = backends.RawBlock // existing storage has no label to go by
	}
	if err := has.CheckVolumeMode(l.IsBlock()); err != nil && !s.Snapshot {
		return s, err
	}
	switch {
	case s.Size < original.Size:
		return s, backends.ErrInvalid.Errorf("a copy cannot be smaller than %q, which has %s; ask for that or more", has.Name, backends.FormatSize(original.Size))
	case l.FSType != "" && has.FSType != "" && l.FSType != has.FSType:
		return s, backends.ErrInvalid.Errorf("%q holds %s, and so would its copy; ask for that, or for no fsType", has.Name, has.FSType)
	case s.ManyNodes && original.OneNode:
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
	l.Growing = !has.IsBlock() && (has.Growing || isDevice && s.Size > original.Size)
	l.Copied = time.Now().Unix()
	return s, checkSetup(has)
}

// withOriginal readies a volume to be copied, and writes nothing to it. Storage
// with no device sees to consistency itself, and a device that another node has is
// copied as a power cut would leave it.
func (h *held) withOriginal(ctx context.Context, v backends.Volume, op func(backends.CloneSource) error) error {
	remaining, err := h.release(ctx)
	if err != nil {
		return err
	}
	// Even with no records, a node-local volume may be mounted in a container, or by hand.
	isIdleHere := len(remaining) == 0 && h.pool.Kind.Reach != backends.OwnNode
	if !h.pool.Kind.Block || isIdleHere || isSnapshot(v.Labels.Name) {
		return op(backends.CloneSource{Volume: v, Hold: func(capture func() error) error { return afterFlush(remaining, capture) }})
	}
	return h.withOpen(ctx, v, func(ctx context.Context, s *staged) error {
		if s.volume.Labels.IsBlock() {
			return s.withDeviceOriginal(op)
		}
		// While this is open, nobody can mount the device.
		claim, err := os.OpenFile(s.device.Name(), os.O_RDONLY|unix.O_EXCL, 0)
		if errors.Is(err, unix.EBUSY) {
			return s.withMountedOriginal(ctx, op)
		} else if err != nil {
			return err
		}
		defer claim.Close()
		if err := claim.Sync(); err != nil {
			return err
		}
		return op(backends.CloneSource{Volume: s.volume, Hold: func(capture func() error) error { return capture() }})
	})
}

// withMountedOriginal joins the volume's other mounts, so as to freeze it.
func (s *staged) withMountedOriginal(ctx context.Context, op func(backends.CloneSource) error) error {
	from := backends.CloneSource{Volume: s.volume, HoldLimit: s.freezeLimit(), Hold: func(capture func() error) error { return s.whileFrozen(ctx, capture) }}
	s.isShared = true
	if err := cmp.Or(s.checkCopyCanEnd(), s.checkFilesystem()); err != nil {
		return err
	}
	if err := s.mountSource(true); err != nil {
		return err
	}
	if err := blockfs.CheckRunning(s.dir); err != nil {
		return backends.ErrUnavailable.Errorf("volume %q cannot be copied while it is mounted: %w; stop its pods first", s.volume.Labels.Name, err)
	}
	if err := host.Flush(s.dir); err != nil {
		return err
	}
	return op(from)
}

// afterFlush needs only one of the mounts, since they share a filesystem.
func afterFlush(uses []use, capture func() error) error {
	for _, u := range uses {
		if visible, _ := host.IsMountPoint(u.Dir); visible {
			if err := host.Flush(u.Dir); err != nil {
				return err
			}
			break
		}
	}
	return capture()
}

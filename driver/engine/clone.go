package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"stowage/backends"
	"stowage/driver/host"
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
	err = h.change(ctx, h.keyOf(s.Labels.Origin), func(ctx context.Context, source *held) error {
		original, err := source.lookup(ctx, s.Labels.Origin)
		if err != nil {
			return err
		}
		return source.withOriginal(ctx, original, func(from backends.Original) (err error) {
			if s, err = inherit(s, from.Volume, h.pool.Kind.Block); err != nil {
				return err
			}
			from.Progress = progress
			return h.untidily(func() (err error) {
				v, err = cloner.Clone(ctx, from, s)
				return err
			})
		})
	})
	return v, err
}

// inherit completes a copy's spec from its original.
func inherit(s backends.Spec, original backends.Volume, isDevice bool) (backends.Spec, error) {
	has, l := original.Labels, &s.Labels
	s.Size = cmp.Or(s.Size, original.Size)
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
	l.FSType, l.FSID, l.Setup, l.Mounted = has.FSType, has.FSID, has.Setup, has.Mounted
	l.Mode, l.Owner = cmp.Or(l.Mode, has.Mode), cmp.Or(l.Owner, has.Owner)
	l.Growing = has.Growing || isDevice && s.Size > original.Size
	l.Copied = time.Now().Unix()
	return s, nil
}

// withOriginal readies a volume to be copied. Storage with no device sees to
// consistency itself, and a device that another node has is copied as a power cut would leave it.
func (h *held) withOriginal(ctx context.Context, v backends.Volume, op func(backends.Original) error) error {
	remaining, err := h.release(ctx)
	if err != nil {
		return err
	}
	// Even when it is idle, a node-local volume is mounted to learn which blocks it uses.
	isIdleHere := len(remaining) == 0 && h.pool.Kind.Reach != backends.OwnNode
	if !h.pool.Kind.Block || isIdleHere || isSnapshot(v.Labels.Name) {
		return op(backends.Original{
			Volume: v,
			Hold:   func(capture func() error) error { return afterFlush(remaining, capture) },
			Unused: func() ([]backends.Extent, error) { return nil, nil },
		})
	}
	return h.withStaged(ctx, v, true, func(ctx context.Context, s *staged) error {
		return op(backends.Original{
			Volume: s.volume,
			Hold:   func(capture func() error) error { return s.whileFrozen(ctx, capture) },
			Unused: func() ([]backends.Extent, error) { return host.UnusedExtents(s.dir) },
		})
	})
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

func (h *held) frozenMark() string { return h.path(recordsDir, h.key, ".frozen") }

func (s *staged) whileFrozen(ctx context.Context, op func() error) error {
	if err := os.WriteFile(s.frozenMark(), nil, 0o600); err != nil {
		return err
	}
	err := host.WhileFrozen(ctx, s.dir, op)
	return errors.Join(err, os.Remove(s.frozenMark()))
}

// thawAbandoned is for a copy that was killed together with its guard. It comes
// before any unmount, after which nothing could reach the filesystem to thaw it.
func (h *held) thawAbandoned() error {
	if !exists(h.frozenMark()) {
		return nil
	}
	uses, err := h.uses(h.key)
	dirs := []string{h.path(stagingDir, h.key)}
	for _, u := range uses {
		dirs = append(dirs, u.Dir)
	}
	for _, dir := range dirs {
		if mounted, _ := host.IsMountPoint(dir); mounted {
			err = errors.Join(err, host.Thaw(dir))
		}
	}
	if err != nil {
		return err
	}
	return os.Remove(h.frozenMark())
}

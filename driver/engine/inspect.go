package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/identity"
)

// Status is a volume as this node sees it now.
type Status struct {
	backends.Volume

	// Used and Inodes are nil where they are not known.
	Used         *int64
	Inodes       *backends.Inodes
	SizeEnforced bool
	AttachedTo   string
	Mounts       []Mount
}

// Mount is one place where a volume is mounted.
type Mount struct {
	Dir      string
	ReadOnly bool
}

// List returns the pool's volumes, sorted by name. It takes no lock. If some volumes cannot be read, it returns the
// others together with an error.
func (e *Engine) List(ctx context.Context, withUse bool) ([]Status, error) {
	volumes, err := e.Contents(ctx)
	volumes = slices.DeleteFunc(volumes, func(v backends.Volume) bool { return isSnapshot(v.Labels.Name) || v.Labels.Unfinished != "" })
	type outcome struct {
		status Status
		err    error
	}
	outcomes := forEach(ctx, volumes, func(v backends.Volume) outcome {
		s, err := e.status(ctx, v, withUse)
		return outcome{s, err}
	}, func(v backends.Volume) outcome {
		return outcome{Status{Volume: v}, fmt.Errorf("volume %q did not answer: %w", v.Labels.Name, ctx.Err())}
	})
	statuses, errs := make([]Status, len(volumes)), []error{err}
	for i, o := range outcomes {
		statuses[i], errs = o.status, append(errs, o.err)
	}
	return statuses, errors.Join(errs...)
}

// Contents returns everything that the storage lists for the pool, including snapshots and unfinished volumes, sorted
// by name.
func (e *Engine) Contents(ctx context.Context) ([]backends.Volume, error) {
	if err := e.checkStorageIdentity(ctx); err != nil {
		return nil, err
	}
	volumes, err := e.backend.List(ctx)
	if len(volumes) > 0 {
		e.recordStorageID(ctx)
	}
	slices.SortFunc(volumes, func(a, b backends.Volume) int { return strings.Compare(a.Labels.Name, b.Labels.Name) })
	return volumes, err
}

// splitListError splits an error from Backend.List into the volumes that could not be read, and any failure of the
// storage itself.
func splitListError(err error) (unreadable []backends.VolumeError, rest error) {
	if volume, ok := err.(backends.VolumeError); ok { //nolint:errorlint // this walks the tree itself
		return []backends.VolumeError{volume}, nil
	}
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok || !errors.As(err, new(backends.VolumeError)) {
		return nil, err
	}
	for _, part := range joined.Unwrap() {
		volumes, err := splitListError(part)
		unreadable, rest = append(unreadable, volumes...), errors.Join(rest, err)
	}
	return unreadable, rest
}

// Describe returns one volume. It takes no lock.
func (e *Engine) Describe(ctx context.Context, fullName string, withUse bool) (Status, error) {
	if err := checkFullName(fullName); err != nil {
		return Status{}, err
	}
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		return Status{}, err
	}
	v, err := e.lookup(ctx, fullName)
	if err != nil {
		return Status{}, err
	}
	return e.status(ctx, v, withUse)
}

func (e *Engine) status(ctx context.Context, v backends.Volume, withUse bool) (Status, error) {
	s := Status{Volume: v, SizeEnforced: e.pool.EnforcesSize(v.Key) && !v.Unlimited}
	refs, err := e.mountRefs(v.Key)
	errs := []error{err}
	for _, ref := range refs {
		errs = append(errs, ref.statusErr)
		if ref.mounted && ref.statusErr == nil {
			m := Mount{Dir: ref.Dir}
			if _, err := host.Probe(ctx, ref.Dir); err == nil {
				m.ReadOnly, _ = ref.isReadOnly() // this stays false if it cannot be told
			}
			s.Mounts = append(s.Mounts, m)
		}
	}
	slices.SortFunc(s.Mounts, func(a, b Mount) int { return strings.Compare(a.Dir, b.Dir) })
	if attacher, ok := e.backend.(backends.Attacher); ok {
		s.AttachedTo, err = attacher.AttachedTo(ctx, v)
		errs = append(errs, err)
	}
	if withUse && !v.Labels.IsBlock() {
		s.Used, s.Inodes = e.used(ctx, s), e.inodes(ctx, v, refs)
	}
	return s, errors.Join(errs...)
}

// used returns the bytes in use in a volume, or nil if that is not known. It prefers to ask a mount, because the
// superblock on disk lags behind.
func (e *Engine) used(ctx context.Context, s Status) *int64 {
	for _, m := range s.Mounts {
		if visible, _ := host.IsMountPoint(m.Dir); visible && e.pool.Kind.Block {
			if _, used, err := host.FilesystemSpace(m.Dir); err == nil {
				return &used
			}
		}
	}
	if reporter, ok := e.backend.(backends.UsageReporter); ok {
		if used, err := reporter.Used(ctx, s.Volume); err == nil {
			return &used
		}
	}
	return nil
}

// RequireUnmounted returns ErrInUse if any of the pool's volumes is mounted on
// this node. It does not ask the storage.
func (e *Engine) RequireUnmounted() error {
	if _, err := identity.Check(e.pool); err != nil {
		return fmt.Errorf("cannot tell whether volumes are mounted: %w", err)
	}
	entries, err := host.ReadDir(e.path(recordsDir))
	for _, entry := range entries {
		refs, err := e.mountRefs(entry.Name())
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(refs, func(ref mountRef) bool { return ref.mounted }); i >= 0 {
			return refs[i].errInUse()
		}
	}
	return err
}

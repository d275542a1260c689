package clouddisk

import (
	"cmp"
	"context"
	"errors"

	"stowage/backends"
	"stowage/backends/internal/immutable"
	"stowage/driver/host"
)

// The optional interfaces that every cloud's backend implements.
var (
	_ backends.Attacher          = backend{}
	_ backends.AttachmentChecker = backend{}
	_ backends.PreProvisioned    = backend{}
	_ backends.Cleaner           = backend{}
)

// backend is the part that editableBackend and immutableBackend share.
type backend struct {
	service Service
	config  Config
}

func volumeOf(d Disk) (v backends.Volume, err error) {
	v = backends.Volume{Key: d.Name, Size: d.Size, Zone: d.Zone, Region: d.Region}
	v.Labels, err = d.labels()
	return v, err
}

// lookup returns the session's volume. It returns ErrNotFound for a disk whose creation failed, which Create then
// replaces.
func (s session) lookup(ctx context.Context) (backends.Volume, error) {
	d, err := s.disk(ctx)
	if err != nil {
		return backends.Volume{}, err
	}
	v, err := volumeOf(d)
	switch {
	case err != nil:
		return v, err
	case s.createFailed(d, v.Labels):
		return backends.Volume{}, backends.ErrNotFound.Errorf("the creation of disk %s failed", d.ID)
	case d.State == Broken:
		return v, backends.ErrUnavailable.Errorf("the service reports a fault in disk %s; it is untouched: %s", d.ID, cmp.Or(d.Remedy, "it needs the service's own tools"))
	case s.immutable && d.AttachedTo == thisInstance():
		v.Labels.Setup, err = s.probeInitState(ctx, d)
	}
	return v, err
}

// createFailed reports whether the disk's creation failed, so that it holds no data and may be deleted. A Broken disk
// counts if its labels say Blank, unless they are immutable and so say Blank for ever.
func (s session) createFailed(d Disk, l backends.Labels) bool {
	return d.State == CreateFailed || d.State == Broken && l.Setup == backends.Blank && !s.immutable
}

func (b backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	return withSession(ctx, b, backends.Volume{Key: key}, func(s session) (backends.Volume, error) { return s.lookup(ctx) })
}

func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	v := backends.Volume{Key: key, Existing: existing}
	d, err := withSession(ctx, b, v, func(s session) (Disk, error) { return s.disk(ctx) })
	v.Size = d.Size
	return v, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, _ error) {
	disks, err := withSession(ctx, b, backends.Volume{}, func(s session) ([]Disk, error) { return s.List(ctx) })
	errs := []error{err}
	for _, d := range disks {
		if !backends.IsKey(d.Name) || !d.isLabelled() {
			continue
		}
		if v, err := volumeOf(d); err != nil {
			errs = append(errs, backends.VolumeError{Key: d.Name, Err: err})
		} else if v.Key == backends.Key(b.config.Pool, v.Labels.Name) {
			volumes = append(volumes, v)
		}
	}
	return volumes, errors.Join(errs...)
}

func (b backend) Create(ctx context.Context, spec backends.Spec) (backends.Volume, error) {
	return withSession(ctx, b, backends.Volume{Key: spec.Key}, func(s session) (backends.Volume, error) {
		v, err := s.lookup(ctx)
		if errors.Is(err, backends.ErrNotFound) {
			if err = b.create(ctx, s, spec); err == nil {
				v, err = s.lookup(ctx)
			}
		}
		if err != nil {
			return v, err
		}
		return v, v.Satisfies(spec)
	})
}

func (b backend) create(ctx context.Context, s session, spec backends.Spec) (err error) {
	if spec.Labels.FSType, spec.Size, err = spec.Filesystem(b.service.Unit); err != nil {
		return err
	}
	// Choose the filesystem's UUID now. If a stale writer later restores these Blank labels, the engine can still
	// recognise the volume's own filesystem by it.
	spec.Labels.Setup, spec.Labels.FSID = backends.Blank, host.NewFilesystemID()
	if s.immutable {
		spec.Labels = immutable.Labels(spec.Labels)
	}
	text, err := host.EncodeLabels(spec.Labels)
	if err != nil {
		return err
	}
	if err := s.remove(ctx, s.createFailed); err != nil {
		return err
	}
	switch err = s.Create(ctx, spec, withLabels(nil, text)); {
	case err == nil:
		host.Checkpoint("volume-drafted")
	case !errors.Is(err, ErrRaced):
		_ = s.remove(ctx, s.createFailed) // if this fails, the next Create removes the disk
	}
	return err
}

// remove deletes the session's disk if shouldRemove returns true for it. It refuses a disk that is attached or lacks
// Stowage's tags, and succeeds if there is no disk.
func (s session) remove(ctx context.Context, shouldRemove func(Disk, backends.Labels) bool) error {
	_, err := s.reconcile(ctx, func(d Disk) (bool, error) {
		labels, err := d.labels()
		if err != nil || !shouldRemove(d, labels) {
			return true, err
		}
		if d.AttachedTo != "" {
			return false, errAttachedElsewhere(d)
		}
		return false, nil
	}, func(d Disk) error { return s.Delete(ctx, d) })
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}

func (b backend) Delete(ctx context.Context, key string) error {
	return b.do(ctx, backends.Volume{Key: key}, func(s session) error {
		return s.remove(ctx, func(Disk, backends.Labels) bool { return true })
	})
}

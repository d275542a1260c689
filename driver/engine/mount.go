package engine

import (
	"cmp"
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// Request describes the volume that a call asks for. Every field but Name is optional.
type Request struct {
	Name   string
	Size   int64
	FSType string
	Mode   string

	// Block asks for a raw block volume, which is mounted as a device file. FSType and Mode then do not apply.
	Block bool

	// MountOptions are separated by commas, as for mount(8). Create only checks them.
	MountOptions string

	// Existing is the storage's own name for a pre-provisioned volume, which is then used in place of Name.
	Existing string

	// FromSnapshot or FromVolume names what a new volume is to be a copy of.
	FromSnapshot, FromVolume string

	// These are as in [backends.Spec].
	Options     backends.Values
	ManyNodes   bool
	Node, Zone  string
	ClaimLabels map[string]string

	ClaimAnnotations map[string]string

	// Namespace is the owner of a new volume, and Claim is the NAMESPACE/NAME of the claim that it is created for.
	Namespace string
	Claim     string

	// SinglePod is set if that claim is ReadWriteOncePod. In a mount, it asks for this to be the volume's only mount.
	SinglePod bool

	ReadOnly  bool
	Ephemeral bool

	// FSGroup is the pod's fsGroup, or nil if it has none.
	FSGroup *int

	// Pod is nil when the caller is root at a shell.
	Pod *Pod
}

// Pod identifies the pod that a mount is for. It comes from the kubelet, so the pod's author cannot forge it.
type Pod struct {
	Namespace string
	UID       string
}

// Mount mounts the volume at dir, if the caller is allowed to use it. If Mount fails, nothing is mounted at dir.
func (e *Engine) Mount(ctx context.Context, dir string, r Request) error {
	a, err := e.accessFor(r)
	if err = cmp.Or(err, e.checkFSGroup(r)); err != nil {
		return err
	}
	return e.mount(ctx, dir, r, a)
}

// Stage mounts an existing volume at dir on behalf of no pod. It serves FlexVolume's mountdevice and CSI's
// NodeStageVolume.
func (e *Engine) Stage(ctx context.Context, dir string, r Request) error {
	if err := CheckName(r.Name); err != nil {
		return err
	}
	return e.mount(ctx, dir, r, access{fullName: r.FullName(), stageOnly: true})
}

// mount is the common part of Mount and Stage. It records the target, finds or creates the volume, opens and prepares
// it at the work mount, and then publishes it at dir.
func (e *Engine) mount(ctx context.Context, dir string, r Request, a access) error {
	if r.FromSnapshot != "" || r.FromVolume != "" {
		return backends.ErrInvalid.Errorf("a mount never makes a copy; give fromSnapshot or fromVolume to provision, and then mount without it")
	}
	options, err := e.mountOptionsOf(r)
	if err = cmp.Or(err, e.checkVolumeMode(r, a.fullName)); err != nil {
		return err
	}
	if r.ReadOnly {
		options.flags |= unix.MS_RDONLY
	}
	r.ReadOnly = options.flags&unix.MS_RDONLY != 0
	key := e.keyOf(a.fullName)
	if dir, err = e.checkTarget(ctx, dir, key, r.Block); err != nil {
		return err
	}
	return e.withLockAndRelease(ctx, key, func(ctx context.Context, lv *lockedVolume) error {
		if err := lv.recordTarget(record{Volume: a.fullName, Dir: dir, Staged: a.stageOnly, Ephemeral: a.ephemeral, Block: r.Block}); err != nil {
			return err
		}
		host.Checkpoint("recorded")
		v, err := lv.getOrCreate(ctx, r, a)
		if err != nil {
			return err
		}
		if err := lv.requireOnlyPod(v, dir, r.SinglePod && !a.stageOnly); err != nil {
			return err
		}
		return lv.withOpen(ctx, v, func(ctx context.Context, w *workMount) error {
			w.options = options
			if err := w.prepareFor(ctx, a, r.ReadOnly); err != nil {
				return err
			}
			w.applyFSGroup(r)
			host.Checkpoint("staged")
			if r.Block {
				return w.publishDevice(dir, r.ReadOnly)
			}
			return publish(w.dir, dir, options.flags&^filesystemFlags)
		})
	})
}

// fsType returns the FSType label that corresponds to the request.
func (r Request) fsType() string {
	if r.Block {
		return backends.RawBlock
	}
	return r.FSType
}

// prepareFor does all that must precede publishing: it checks the owner, mounts the volume at the work mount, takes
// ownership, and tries any outstanding growth.
func (w *workMount) prepareFor(ctx context.Context, a access, readOnly bool) error {
	if err := a.checkOwner(w.volume.Labels); err != nil {
		return err
	}
	if err := w.prepareAndMount(ctx, readOnly); err != nil {
		return err
	}
	if err := w.checkSyncOptions(); err != nil && !readOnly {
		return err
	}
	// Two namespaces on two nodes may both find the volume unowned. takeOwnership checks again within the update, so
	// only one of them succeeds.
	claimed := w.volume.Labels
	err := a.takeOwnership(&claimed)
	if err == nil && claimed != w.volume.Labels {
		err = w.updateLabels(ctx, &w.volume, a.takeOwnership)
	}
	if err != nil || readOnly {
		return err
	}
	return w.growForMount(ctx, a.size)
}

// getOrCreate looks the volume up and checks that it matches the request. If it is missing, it is created where the
// caller is allowed to.
func (lv *lockedVolume) getOrCreate(ctx context.Context, r Request, a access) (backends.Volume, error) {
	v, err := lv.lookup(ctx, a.fullName)
	if errors.Is(err, backends.ErrNotFound) {
		if a.size > 0 {
			r.Namespace = a.owner
			return lv.create(ctx, lv.spec(a.fullName, r))
		}
		if a.mustOwn {
			return v, backends.ErrNotFound.Errorf("%w; for an inline volume, add the option size", err)
		}
	}
	if err != nil {
		return v, err
	}
	if err := a.checkOwner(v.Labels); err != nil {
		return v, err
	}
	if v.Existing != "" {
		v.Labels.FSType = r.fsType() // a pre-provisioned volume has no label for its filesystem
		return v, lv.requireSameMode(r)
	}
	if err := v.Labels.CheckVolumeMode(r.Block); err != nil {
		return v, err
	}
	if !r.Block && r.FSType != "" && v.Labels.FSType != "" && r.FSType != v.Labels.FSType {
		return v, backends.ErrConflict.Errorf("volume %q holds %s, not %s, and is never reformatted; ask for %[2]s, or for no fsType", a.fullName, v.Labels.FSType, r.FSType)
	}
	return v, nil
}

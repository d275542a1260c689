package engine

import (
	"cmp"
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// Request asks for a volume. All but Name is optional.
type Request struct {
	Name   string
	Size   int64
	FSType string
	Mode   string

	// Block asks for a raw block volume, and then FSType and Mode do not apply. Its mount is a device's node.
	Block bool

	// MountOptions are separated by commas, as for mount(8). Create only checks them.
	MountOptions string

	// Existing names storage that Stowage did not create, in place of Name.
	Existing string

	// FromSnapshot or FromVolume names what a new volume is to be a copy of.
	FromSnapshot, FromVolume string

	// These are as in [backends.Spec].
	Options     backends.Values
	ManyNodes   bool
	Node, Zone  string
	ClaimLabels map[string]string

	ClaimAnnotations map[string]string

	// Namespace is to own the volume, and Claim is what it is made for.
	Namespace string
	Claim     string

	// SinglePod is set if that claim is ReadWriteOncePod. For a mount, it asks to be the only one.
	SinglePod bool

	ReadOnly  bool
	Ephemeral bool

	// FSGroup is the pod's, if it has one.
	FSGroup *int

	// Pod is nil when the caller is root at a shell.
	Pod *Pod
}

// Pod is what the kubelet vouches for.
type Pod struct {
	Namespace string
	UID       string
}

// Mount makes the volume appear at dir, if the caller may have it. Nothing
// appears there unless it succeeds.
func (e *Engine) Mount(ctx context.Context, dir string, r Request) error {
	a, err := e.accessFor(r)
	if err = cmp.Or(err, e.checkFSGroup(r)); err != nil {
		return err
	}
	return e.mount(ctx, dir, r, a)
}

// Stage mounts a volume that exists at dir, on behalf of no pod.
func (e *Engine) Stage(ctx context.Context, dir string, r Request) error {
	if err := CheckName(r.Name); err != nil {
		return err
	}
	return e.mount(ctx, dir, r, access{fullName: r.FullName(), stageOnly: true})
}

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
	return e.change(ctx, key, func(ctx context.Context, h *held) error {
		if err := h.claimTarget(record{Volume: a.fullName, Dir: dir, Staged: a.stageOnly, Ephemeral: a.ephemeral, Block: r.Block}); err != nil {
			return err
		}
		host.Checkpoint("recorded")
		v, err := h.obtain(ctx, r, a)
		if err != nil {
			return err
		}
		if err := h.requireOnlyPod(v, dir, r.SinglePod && !a.stageOnly); err != nil {
			return err
		}
		return h.withOpen(ctx, v, func(ctx context.Context, s *staged) error {
			s.options = options
			if err := s.stageFor(ctx, a, r.ReadOnly); err != nil {
				return err
			}
			s.applyFSGroup(r)
			host.Checkpoint("staged")
			if r.Block {
				return s.commitDevice(dir, r.ReadOnly)
			}
			return commit(s.dir, dir, options.flags&^filesystemFlags)
		})
	})
}

// fsType is what the request asks for as a volume's label.
func (r Request) fsType() string {
	if r.Block {
		return backends.RawBlock
	}
	return r.FSType
}

// stageFor readies an open volume for a caller, and claims it.
func (s *staged) stageFor(ctx context.Context, a access, readOnly bool) error {
	if err := a.admit(s.volume.Labels); err != nil {
		return err
	}
	if err := s.stage(ctx, readOnly); err != nil {
		return err
	}
	if err := s.checkSyncs(); err != nil && !readOnly {
		return err
	}
	// Of two namespaces on two nodes that find it unclaimed, the storage admits one.
	claimed := s.volume.Labels
	err := a.claim(&claimed)
	if err == nil && claimed != s.volume.Labels {
		err = s.updateLabels(ctx, &s.volume, a.claim)
	}
	if err != nil || readOnly {
		return err
	}
	return s.growForMount(ctx, a.size)
}

// obtain finds the volume, or creates it where the caller may.
func (h *held) obtain(ctx context.Context, r Request, a access) (backends.Volume, error) {
	v, err := h.lookup(ctx, a.fullName)
	if errors.Is(err, backends.ErrNotFound) {
		if a.size > 0 {
			r.Namespace = a.owner
			return h.create(ctx, h.spec(a.fullName, r))
		}
		if a.mustOwn {
			return v, backends.ErrNotFound.Errorf("%w; for an inline volume, add the option size", err)
		}
	}
	if err != nil {
		return v, err
	}
	if err := a.admit(v.Labels); err != nil {
		return v, err
	}
	if v.Existing != "" {
		v.Labels.FSType = r.fsType() // it has no label to go by
		return v, h.requireSameMode(r)
	}
	if err := v.Labels.CheckVolumeMode(r.Block); err != nil {
		return v, err
	}
	if !r.Block && r.FSType != "" && v.Labels.FSType != "" && r.FSType != v.Labels.FSType {
		return v, backends.ErrConflict.Errorf("volume %q holds %s, not %s, and is never reformatted; ask for %[2]s, or for no fsType", a.fullName, v.Labels.FSType, r.FSType)
	}
	return v, nil
}

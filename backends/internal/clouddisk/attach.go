package clouddisk

import (
	"cmp"
	"context"
	"errors"
	"os"

	"stowage/backends"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

func thisInstance() string {
	hostname, _ := os.Hostname() // Linux always has one
	return cmp.Or(backends.InstanceOf(hostname), "localhost")
}

func heldBy(d Disk) error {
	return backends.ErrInUse.Errorf("the disk %s is attached to the instance %s, and is never taken from it; stop its pod there, or detach it", d.ID, d.Holder)
}

func (s session) device(ctx context.Context, d Disk) (string, error) {
	address, err := s.Address(ctx, d)
	if err != nil {
		return "", err
	}
	return finder.Await(ctx, address, d.Size)
}

// attach returns the disk once the instance holds it. before runs only if the disk is free.
func (s session) attach(ctx context.Context, instance string, before func() error) (attached Disk, err error) {
	err = s.change(ctx, func(d Disk) error {
		switch attached = d; d.Holder {
		case instance:
			return nil
		case "":
		default:
			return heldBy(d)
		}
		if err := before(); err != nil {
			return err
		}
		if err := s.Attach(ctx, d, instance); err != nil {
			// Another instance may have got there first.
			if now, lookErr := s.disk(ctx); lookErr != nil || now.Holder == "" {
				return err
			}
		}
		host.Checkpoint("attached")
		return ErrRaced // to look again, and see who has it
	})
	return attached, err
}

// detach refuses a disk that is mounted on this machine, in whatever mount namespace.
func (s session) detach(ctx context.Context, instance string) error {
	err := s.change(ctx, func(d Disk) error {
		if d.Holder != instance {
			return nil
		}
		if instance == thisInstance() {
			if err := s.checkIdle(ctx, d); err != nil {
				return err
			}
		}
		return s.Detach(ctx, d)
	})
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}

func (s session) checkIdle(ctx context.Context, d Disk) error {
	address, err := s.Address(ctx, d)
	if err != nil {
		return err
	}
	device, err := finder.Find(address)
	if device == "" {
		return err
	}
	if busy, _ := host.IsDeviceBusy(device); busy {
		return backends.ErrInUse.Errorf("%s is still mounted, perhaps in a container; it is detached once that ends", device)
	}
	return nil
}

// Open leaves a state only for an attachment that Close is to undo.
func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	remember := func() error { return b.config.Write(v.Key, nodestate.State{Name: v.Existing, Via: thisInstance()}) }
	device, err := with(ctx, b, v, func(s session) (string, error) {
		d, err := s.attach(ctx, thisInstance(), remember)
		if err != nil {
			return "", err
		}
		return s.device(ctx, d)
	})
	if err != nil || b.config.ControllerAttaches {
		return backends.Source{Device: device}, err
	}
	// With no controller, it is an earlier call's attachment, which finished after that call gave up.
	_, remembered, err := b.config.Read(v.Key)
	if !remembered && err == nil {
		err = remember()
	}
	return backends.Source{Device: device}, err
}

func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.config.Read(key)
	if state.AttachedTo != "" {
		return nil
	}
	if open {
		err = b.do(ctx, backends.Volume{Key: key, Existing: state.Name}, func(s session) error { return s.detach(ctx, state.Via) })
	}
	if err != nil {
		return err
	}
	return b.config.Remove(key)
}

func (b backend) Debris(context.Context) ([]string, error) { return b.config.Debris() }

func (b backend) Sweep(_ context.Context, key string) error { return b.config.Sweep(key) }

// keepUntilDetach stops Close from undoing an attachment to this instance.
func (b backend) keepUntilDetach(key, node string) error {
	if b.config.ControllerAttaches {
		return b.config.Remove(key) // another machine's controller may be the one to detach it
	}
	return b.config.Write(key, nodestate.State{AttachedTo: node})
}

// Attach returns no device for another machine, where only that machine can tell.
func (b backend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	return with(ctx, b, v, func(s session) (string, error) {
		d, err := s.attach(ctx, backends.InstanceOf(node), func() error { return nil })
		if err != nil || d.Holder != thisInstance() {
			return "", err
		}
		if err := b.keepUntilDetach(v.Key, node); err != nil {
			return "", err
		}
		// The controller manager may be on this instance, but in a container with no devices.
		address, err := s.Address(ctx, d)
		if err != nil {
			return "", err
		}
		return finder.Find(address)
	})
}

func (b backend) AttachedTo(ctx context.Context, v backends.Volume) (string, error) {
	d, err := with(ctx, b, v, func(s session) (Disk, error) { return s.disk(ctx) })
	return d.Holder, err
}

func (b backend) AwaitDevice(ctx context.Context, v backends.Volume) (string, error) {
	return with(ctx, b, v, func(s session) (string, error) {
		d, err := s.disk(ctx)
		if err != nil {
			return "", err
		}
		if d.Holder != thisInstance() {
			return "", backends.ErrNotFound.Errorf("the disk %s is not attached to this instance, %s; call attach first", d.ID, thisInstance())
		}
		return s.device(ctx, d)
	})
}

func (b backend) Detach(ctx context.Context, v backends.Volume, node string) error {
	if err := b.do(ctx, v, func(s session) error { return s.detach(ctx, backends.InstanceOf(node)) }); err != nil {
		return err
	}
	return b.config.Remove(v.Key)
}

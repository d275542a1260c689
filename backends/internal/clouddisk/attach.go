package clouddisk

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strings"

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
	return backends.ErrInUse.Errorf("the disk %s is attached to the instance %s, and is never taken from it; stop its pod there, or detach it", d.ID, strings.Join(d.holders(), " and "))
}

// attach returns the disk once the instance holds it. before runs only if the disk is free.
func (s session) attach(ctx context.Context, instance string, before func() error) (Disk, error) {
	return s.converge(ctx, func(d Disk) (bool, error) {
		if d.Holder != "" && d.Holder != instance || len(d.AlsoHeldBy) > 0 {
			return false, heldBy(d)
		}
		return d.Holder == instance && d.State != Detaching, nil
	}, func(d Disk) error {
		if d.State == Detaching {
			// The disk would vanish from under its next pod. A detach that has stalled ends only if it is asked for again.
			return s.detach(ctx, instance)
		}
		if err := before(); err != nil {
			return err
		}
		if err := s.Attach(ctx, d, instance); err != nil {
			return err
		}
		host.Checkpoint("attached")
		return nil
	})
}

// holds is false only if the service can tell that the instance does not have the disk.
func (s session) holds(ctx context.Context, d Disk, instance string) (bool, error) {
	if slices.Contains(d.holders(), instance) {
		return true, nil
	}
	if verifier, ok := s.Cloud.(Verifier); ok {
		return false, verifier.VerifyDetached(ctx, d, instance)
	}
	return false, nil
}

// detach refuses a disk that is mounted on this machine.
func (s session) detach(ctx context.Context, instance string) error {
	var finished bool
	_, err := s.converge(ctx, func(d Disk) (bool, error) {
		held, err := s.holds(ctx, d, instance)
		return !held, err
	}, func(d Disk) error {
		if finished {
			return nil // the disk's own record lags, and a second request would be refused
		}
		if d.Holder = instance; instance == thisInstance() {
			if err := s.dropDevice(ctx, d); err != nil {
				return err
			}
		}
		err := s.Detach(ctx, d)
		finished = err == nil
		return err
	})
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}

// Open leaves a state only for an attachment that Close is to undo.
func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	remember := func() error { return b.config.Write(v.Key, nodestate.State{Name: v.Existing, Via: thisInstance()}) }
	source, err := with(ctx, b, v, func(s session) (backends.Source, error) {
		d, err := s.attach(ctx, thisInstance(), remember)
		if err != nil {
			return backends.Source{}, err
		}
		device, address, err := s.device(ctx, d)
		if err == nil && address.LUN != nil {
			b.noteDevice(v.Key, device)
		}
		return backends.Source{Device: device, Encrypted: d.Encrypted}, err
	})
	if err != nil || b.config.ControllerAttaches {
		return source, err
	}
	// With no controller, it is an earlier call's attachment, which finished after that call gave up.
	_, remembered, err := b.config.Read(v.Key)
	if !remembered && err == nil {
		err = remember()
	}
	return source, err
}

func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.config.Read(key)
	if state.AttachedTo != "" {
		return nil
	}
	if err := b.dropNotedDevice(key); err != nil {
		return err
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

var _ backends.AttachmentChecker = backend{}

func (b backend) IsAttachedTo(ctx context.Context, v backends.Volume, node string) (bool, error) {
	return with(ctx, b, v, func(s session) (bool, error) {
		d, err := s.disk(ctx)
		if err != nil {
			return false, err
		}
		return s.holds(ctx, d, backends.InstanceOf(node))
	})
}

func (b backend) AwaitDevice(ctx context.Context, v backends.Volume) (string, error) {
	return with(ctx, b, v, func(s session) (string, error) {
		d, err := s.disk(ctx)
		switch {
		case err != nil:
			return "", err
		case len(d.AlsoHeldBy) > 0:
			return "", heldBy(d)
		case d.Holder != thisInstance():
			return "", backends.ErrNotFound.Errorf("the disk %s is not attached to this instance, %s; call attach first", d.ID, thisInstance())
		case d.State == Detaching:
			return "", backends.ErrUnavailable.Errorf("the disk %s is being detached from this instance; if that does not end, call attach again", d.ID)
		}
		device, _, err := s.device(ctx, d)
		return device, err
	})
}

func (b backend) Detach(ctx context.Context, v backends.Volume, node string) error {
	if err := b.do(ctx, v, func(s session) error { return s.detach(ctx, backends.InstanceOf(node)) }); err != nil {
		return err
	}
	return errors.Join(b.dropNotedDevice(v.Key), b.config.Remove(v.Key))
}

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
	hostname, _ := os.Hostname() // it cannot fail on Linux
	return cmp.Or(backends.InstanceOf(hostname), "localhost")
}

func errAttachedElsewhere(d Disk) error {
	return backends.ErrInUse.Errorf("the disk %s is attached to the instance %s, and is never taken from it; stop its pod there, or detach it", d.ID, strings.Join(d.instances(), " and "))
}

// attach attaches the disk to instance, and returns it. It refuses a disk that another instance has. before runs just
// before an attach request is sent, and so not if the disk is already attached.
func (s session) attach(ctx context.Context, instance string, before func() error) (Disk, error) {
	return s.reconcile(ctx, func(d Disk) (bool, error) {
		if d.AttachedTo != "" && d.AttachedTo != instance || len(d.AlsoAttachedTo) > 0 {
			return false, errAttachedElsewhere(d)
		}
		return d.AttachedTo == instance && d.State != Detaching, nil
	}, func(d Disk) error {
		if d.State == Detaching {
			// Finish a pending detach first, or the disk would vanish under its next pod. A stalled detach completes
			// only if it is requested again.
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

// isAttachedTo reports whether the disk is attached to instance. It returns false with no error only if the service can
// confirm that it is not.
func (s session) isAttachedTo(ctx context.Context, d Disk, instance string) (bool, error) {
	if slices.Contains(d.instances(), instance) {
		return true, nil
	}
	if verifier, ok := s.Cloud.(Verifier); ok {
		return false, verifier.VerifyDetached(ctx, d, instance)
	}
	return false, nil
}

// detach detaches the disk from instance, and succeeds if the disk no longer exists. It refuses a disk that is mounted
// on this machine.
func (s session) detach(ctx context.Context, instance string) error {
	var finished bool
	_, err := s.reconcile(ctx, func(d Disk) (bool, error) {
		attached, err := s.isAttachedTo(ctx, d, instance)
		return !attached, err
	}, func(d Disk) error {
		if finished {
			return nil // the disk's record lags behind the detach, and a second request would be refused
		}
		if d.AttachedTo = instance; instance == thisInstance() {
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

// Open attaches the disk to this machine and waits for its device. It writes node state only for an attachment that
// Close must undo, and so not for one that a controller made.
func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	writeState := func() error { return b.config.Write(v.Key, nodestate.State{Name: v.Existing, Via: thisInstance()}) }
	source, err := withSession(ctx, b, v, func(s session) (backends.Source, error) {
		d, err := s.attach(ctx, thisInstance(), writeState)
		if err != nil {
			return backends.Source{}, err
		}
		device, address, err := s.device(ctx, d)
		if err == nil && address.LUN != nil {
			b.recordDevice(v.Key, device)
		}
		return backends.Source{Device: device, Encrypted: d.Encrypted}, err
	})
	if err != nil || b.config.ControllerAttaches {
		return source, err
	}
	// No controller attaches disks in this pool. So a disk that was already attached is from an earlier call that timed
	// out, and Close must detach it.
	_, hasState, err := b.config.Read(v.Key)
	if !hasState && err == nil {
		err = writeState()
	}
	return source, err
}

func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.config.Read(key)
	if state.AttachedTo != "" {
		return nil
	}
	if err := b.dropRecordedDevice(key); err != nil {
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

// keepUntilDetach makes Close leave an explicit attachment to this instance in place, until Detach is called.
func (b backend) keepUntilDetach(key, node string) error {
	if b.config.ControllerAttaches {
		return b.config.Remove(key) // keep no state: a controller on another machine may be the one to detach it
	}
	return b.config.Write(key, nodestate.State{AttachedTo: node})
}

// Attach attaches the disk to node. It returns the device's path only if node is this machine, since only the attached
// machine can find it.
func (b backend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	return withSession(ctx, b, v, func(s session) (string, error) {
		d, err := s.attach(ctx, backends.InstanceOf(node), func() error { return nil })
		if err != nil || d.AttachedTo != thisInstance() {
			return "", err
		}
		if err := b.keepUntilDetach(v.Key, node); err != nil {
			return "", err
		}
		// Do not wait for the device: the controller manager may run on this instance, but in a container that has no
		// devices.
		address, err := s.Address(ctx, d)
		if err != nil {
			return "", err
		}
		return finder.Find(address)
	})
}

func (b backend) AttachedTo(ctx context.Context, v backends.Volume) (string, error) {
	d, err := withSession(ctx, b, v, func(s session) (Disk, error) { return s.disk(ctx) })
	return d.AttachedTo, err
}

func (b backend) IsAttachedTo(ctx context.Context, v backends.Volume, node string) (bool, error) {
	return withSession(ctx, b, v, func(s session) (bool, error) {
		d, err := s.disk(ctx)
		if err != nil {
			return false, err
		}
		return s.isAttachedTo(ctx, d, backends.InstanceOf(node))
	})
}

func (b backend) AwaitDevice(ctx context.Context, v backends.Volume) (string, error) {
	return withSession(ctx, b, v, func(s session) (string, error) {
		d, err := s.disk(ctx)
		switch {
		case err != nil:
			return "", err
		case len(d.AlsoAttachedTo) > 0:
			return "", errAttachedElsewhere(d)
		case d.AttachedTo != thisInstance():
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
	return errors.Join(b.dropRecordedDevice(v.Key), b.config.Remove(v.Key))
}

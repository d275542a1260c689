package rbd

import (
	"context"
	"errors"
	"log"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	device, err := b.open(ctx, v, "")
	// An image of ours reads as zero where it was never written.
	return backends.Source{Device: device, Zeroed: v.Existing == ""}, err
}

// open fences and maps the image. With a node, that lasts until Detach.
func (b backend) open(ctx context.Context, v backends.Volume, node string) (device string, err error) {
	i := b.imageOf(v)
	state, err := i.record(ctx, node)
	if err != nil {
		return "", err
	}
	afresh, err := i.takeFence(ctx)
	if err != nil {
		return "", err
	}
	host.Checkpoint("fenced")
	m := i.mapper(state)
	if afresh {
		if err := i.checkNobodyElse(ctx, m); err != nil {
			return "", errors.Join(err, i.dropFence(ctx))
		}
	}
	if device, err = m.find(); device == "" && err == nil {
		device, err = m.create(ctx)
	}
	if err != nil {
		return "", err
	}
	return device, i.registerClients(ctx)
}

func (i image) record(ctx context.Context, node string) (nodestate.State, error) {
	state, open, err := i.states.Read(i.key)
	if err != nil {
		return state, err
	}
	if !open {
		info, err := i.info(ctx)
		if err != nil {
			return state, err
		}
		if err := i.checkMappable(info); err != nil {
			return state, err
		}
		state = nodestate.State{Name: i.name, ID: info.ID, Via: i.Settings["mapper"]}
	}
	if node != "" {
		state.AttachedTo = node
	}
	return state, i.states.Write(i.key, state)
}

func (i image) checkMappable(info imageInfo) error {
	switch {
	case info.Mirroring.State == "enabled" && !info.Mirroring.Primary:
		return backends.ErrConflict.Errorf("image %s is a mirror's copy, which changes under its readers; use the primary, or fail over with `rbd mirror image promote`", i.name)
	case i.mapsInKernel() && info.Snapshots > maxSnapshots:
		return i.tooManySnapshots(info.Snapshots) // the kernel would not fail, but hang
	}
	return nil
}

// checkNobodyElse is for a fence that was free. A device of ours then dates from
// before a takeover, and its cache is of data that another node has since changed.
func (i image) checkNobodyElse(ctx context.Context, m mapper) error {
	if err := unmap(ctx, m); err != nil {
		return backends.ErrInUse.Errorf("the volume was taken over while it was mounted here; stop its pods on this node first: %w", err)
	}
	if i.name == i.key {
		return nil
	}
	// Whatever used this image before Stowage knows nothing of the fence.
	watchers, err := i.watchers(ctx)
	if len(watchers) > 0 {
		return backends.ErrInUse.Errorf("another Ceph client, at %s, has image %s open; stop it, and try again", strings.Join(watchers, " and "), i.name)
	}
	return err
}

// unmap refuses a device that is mounted, in whatever mount namespace.
func unmap(ctx context.Context, m mapper) error {
	device, err := m.find()
	if err != nil {
		return err
	}
	if device != "" {
		// A device whose client is dead may not even open.
		if busy, _ := host.IsDeviceBusy(device); busy {
			return backends.ErrInUse.Errorf("%s is still mounted, perhaps in a container; it is released once that ends", device)
		}
	}
	return m.remove(ctx, device)
}

func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.states.Read(key)
	if err != nil || state.AttachedTo != "" {
		return err
	}
	if !open {
		return b.states.Remove(key)
	}
	return b.image(key, state.Name).release(ctx, state)
}

// release gives up the fence only once the device is gone.
func (i image) release(ctx context.Context, state nodestate.State) error {
	if err := unmap(ctx, i.mapper(state)); err != nil {
		return err
	}
	// A reboot loses the key of a secretRef. Its pod must still be able to stop.
	if err := i.dropFence(ctx); errors.Is(err, errNoKey) {
		log.Printf("image %s stays fenced to this node: %v", i.name, err)
	} else if err != nil {
		return err
	}
	return i.states.Remove(i.key)
}

// Unstick kills a client only once its writes can never land. A client that is
// waiting for Ceph is left to wait.
func (b backend) Unstick(ctx context.Context, key string) error {
	state, open, err := b.states.Read(key)
	if !open {
		return err
	}
	i := b.image(key, state.Name)
	m, ok := i.mapper(state).(interface{ server() host.Server })
	if !ok {
		return nil // the kernel's client fails its writes by itself
	}
	m.server().Signal(unix.SIGCONT)
	if _, isUs, err := i.holder(ctx); isUs || err != nil {
		return err
	}
	m.server().Signal(unix.SIGKILL)
	return nil
}

func (b backend) AttachedTo(_ context.Context, v backends.Volume) (string, error) {
	state, _, err := b.states.Read(v.Key)
	return state.AttachedTo, err
}

func (b backend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	before, wasOpen, err := b.states.Read(v.Key)
	if err != nil {
		return "", err
	}
	if before.AttachedTo != "" && before.AttachedTo != node {
		return "", backends.ErrInUse.Errorf("volume %q is attached to node %q; detach it there first", v.Labels.Name, before.AttachedTo)
	}
	device, err := b.open(ctx, v, node)
	if err != nil && !wasOpen {
		_ = b.Detach(ctx, v, node) // failing that, the caller's detach does it
	}
	return device, err
}

func (b backend) AwaitDevice(ctx context.Context, v backends.Volume) (string, error) {
	if node, err := b.AttachedTo(ctx, v); err != nil {
		return "", err
	} else if node == "" {
		return "", backends.ErrNotFound.Errorf("volume %q is not attached; call attach first, on this node", v.Labels.Name)
	}
	return b.open(ctx, v, "")
}

func (b backend) Detach(ctx context.Context, v backends.Volume, _ string) error {
	state, open, err := b.states.Read(v.Key)
	if !open {
		return err
	}
	return b.imageOf(v).release(ctx, state)
}

package rbd

import (
	"context"
	"errors"
	"log"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	device, err := b.open(ctx, v, "")
	// An image of ours reads as zero where it was never written.
	return backends.Source{Device: device, Zeroed: v.Existing == ""}, err
}

// open takes the fence and maps the image. If node is given, it stays mapped until Detach.
func (b backend) open(ctx context.Context, v backends.Volume, node string) (device string, err error) {
	i := b.imageOf(v)
	state, err := i.saveState(ctx, node)
	if err != nil {
		return "", err
	}
	acquired, err := i.takeFence(ctx)
	if err != nil {
		return "", err
	}
	host.Checkpoint("fenced")
	m := i.mapper(state)
	if acquired {
		if err := i.checkExclusive(ctx, m); err != nil {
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

// saveState records on the node that the image may be mapped, and how, so that Close can undo that.
func (i image) saveState(ctx context.Context, node string) (nodestate.State, error) {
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
		return i.errTooManySnapshots(info.Snapshots) // mapping it would hang in the kernel
	}
	return nil
}

// checkExclusive runs when this node has just acquired the fence. Any device that it has for the
// image then dates from before a takeover, and is unmapped because its cache is out of date.
func (i image) checkExclusive(ctx context.Context, m mapper) error {
	if err := unmap(ctx, m); err != nil {
		return backends.ErrInUse.Errorf("the volume was taken over while it was mounted here; stop its pods on this node first: %w", err)
	}
	if i.name == i.key {
		return nil
	}
	// An existing image may be open in a client that is not Stowage, and so ignores the fence.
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
		// The error is ignored because a device whose client has died may not even open.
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

// release unmaps the image, and only then drops the fence, so that no write can follow another node's.
func (i image) release(ctx context.Context, state nodestate.State) error {
	if err := unmap(ctx, i.mapper(state)); err != nil {
		return err
	}
	// A key that came from a secretRef is lost in a reboot. The pod must still be able to stop.
	if err := i.dropFence(ctx); errors.Is(err, cephconn.ErrNoKey) {
		log.Printf("image %s stays fenced to this node: %v", i.name, err)
	} else if err != nil {
		return err
	}
	return i.states.Remove(i.key)
}

// Unstick kills rbd-nbd or rbd-fuse if another node has taken the volume over, since its writes
// can then never succeed. A client that is only waiting for Ceph is left to wait.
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

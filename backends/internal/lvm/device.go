package lvm

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

// device is the kernel's name for an active logical volume, such as dm-3.
type device string

// path is the file that the kernel itself makes. Those in /dev/mapper are udev's or lvm's, and may be missing or stale.
func (d device) path() string { return "/dev/" + string(d) }

// attribute is empty once the device has gone.
func (d device) attribute(name string) string {
	text, _ := os.ReadFile(filepath.Join("/sys/block", string(d), "dm", name))
	return strings.TrimSpace(string(text))
}

func (d device) isSuspended() bool { return d.attribute("suspended") == "1" }

// findDevice asks the kernel, which is much quicker than lvm.
func (b *backend) findDevice(name string) (_ device, isActive bool) {
	// lvm joins the two names with a hyphen, and doubles those within them.
	mapped := strings.ReplaceAll(b.group, "-", "--") + "-" + strings.ReplaceAll(name, "-", "--")
	dirs, _ := filepath.Glob("/sys/block/dm-*")
	for _, dir := range dirs {
		if d := device(filepath.Base(dir)); d.attribute("name") == mapped {
			return d, true
		}
	}
	return "", false
}

// isLive is false for a device that a killed lvm has left suspended, or without a table.
func (d device) isLive() bool {
	size, err := host.DeviceSize(d.path())
	return err == nil && size > 0 && !d.isSuspended()
}

// activate returns the path of a logical volume's device, ready for I/O.
func (b *backend) activate(ctx context.Context, name string) (string, error) {
	d, isActive := b.findDevice(name)
	if isActive && d.isLive() {
		return d.path(), nil
	}
	// A partial volume would give errors in the place of some of its data, whatever lvm.conf allows.
	if err := b.change(ctx, "lvchange", "--activate", "y", "--ignoreactivationskip", "--activationmode", "degraded", b.path(name)); err != nil {
		return "", err
	}
	if d, isActive = b.findDevice(name); !isActive {
		return "", notDone("activated " + b.path(name))
	}
	if _, err := os.Stat(d.path()); err != nil {
		return "", backends.ErrUnavailable.Errorf("%s is active, but %w; in a container, mount the node's /dev", b.path(name), err)
	}
	if !d.isLive() {
		return d.path(), b.refresh(ctx, name)
	}
	return d.path(), nil
}

// refresh loads the device afresh from the metadata, and resumes it.
func (b *backend) refresh(ctx context.Context, name string) error {
	return b.change(ctx, "lvchange", "--refresh", b.path(name))
}

func (b *backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	path, err := b.activate(ctx, nameOf(v))
	return backends.Source{Device: path}, err
}

// Close leaves the logical volume active, as the node's own are. So an unmount
// needs nothing of lvm, and an idle volume can be measured with no lock.
func (b *backend) Close(context.Context, string) error { return nil }

func (b *backend) AttachedTo(_ context.Context, v backends.Volume) (string, error) {
	state, _, err := b.states.Read(v.Key)
	return state.AttachedTo, err
}

func (b *backend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	if holder, err := b.AttachedTo(ctx, v); err != nil {
		return "", err
	} else if holder != "" && holder != node {
		return "", backends.ErrInUse.Errorf("volume %q is attached to node %q; detach it there first", v.Labels.Name, holder)
	}
	path, err := b.activate(ctx, nameOf(v))
	if err != nil {
		return "", err
	}
	return path, b.states.Write(v.Key, nodestate.State{Name: nameOf(v), AttachedTo: node})
}

func (b *backend) AwaitDevice(ctx context.Context, v backends.Volume) (string, error) {
	if holder, err := b.AttachedTo(ctx, v); err != nil {
		return "", err
	} else if holder == "" {
		return "", backends.ErrNotFound.Errorf("volume %q is not attached; call attach first, on the node that holds it", v.Labels.Name)
	}
	return b.activate(ctx, nameOf(v))
}

func (b *backend) Detach(_ context.Context, v backends.Volume, _ string) error {
	return b.states.Remove(v.Key)
}

// superblock activates nothing, since its callers may have no lock.
func (b *backend) superblock(v backends.Volume) (host.Superblock, error) {
	d, isActive := b.findDevice(nameOf(v))
	if !isActive || !d.isLive() {
		return host.Superblock{}, fmt.Errorf("%s is not active", b.path(nameOf(v)))
	}
	f, err := os.Open(d.path())
	if err != nil {
		return host.Superblock{}, err
	}
	defer f.Close()
	return host.ReadSuperblock(f)
}

func (b *backend) Used(_ context.Context, v backends.Volume) (int64, error) {
	super, err := b.superblock(v)
	return super.Used, err
}

func (b *backend) Inodes(_ context.Context, v backends.Volume) (backends.Inodes, error) {
	super, err := b.superblock(v)
	return super.Inodes, err
}

package rbd

import (
	"cmp"
	"context"
	"slices"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/driver/host"
)

// The exit status of the rbd program is an errno.
const (
	statusNoEntry  = 2
	statusBusy     = 16
	statusExists   = 17
	statusNotEmpty = 39
)

// timeoutFlags make a short command give up on a silent cluster well before the call's
// deadline. rbd-nbd and rbd-fuse do not get them, since a pod's I/O must outlast an outage.
var timeoutFlags = []string{"--client-mount-timeout=15", "--rados-mon-op-timeout=30", "--rados-osd-op-timeout=30"}

// image is an RBD image, and the key of the volume that it is.
type image struct {
	backend
	key, name string
}

func (b backend) image(key, name string) image { return image{b, key, name} }

func (b backend) imageOf(v backends.Volume) image { return b.image(v.Key, cmp.Or(v.Existing, v.Key)) }

// command returns a run of one of Ceph's tools, as the pool's user.
func (i image) command(tool string, args ...string) (host.Command, error) {
	login, err := cephconn.LoginFor(i.Settings, i.states, i.key)
	return login.Command(tool, args...), err
}

func (i image) run(ctx context.Context, tool string, args ...string) ([]byte, error) {
	cmd, err := i.command(tool, slices.Concat(timeoutFlags, args)...)
	if err != nil {
		return nil, err
	}
	output, err := cmd.Run(ctx)
	return output, i.classifyError(err)
}

func (i image) rbd(ctx context.Context, args ...string) ([]byte, error) {
	return i.run(ctx, "rbd", append(args, "--pool="+i.Settings["pool"])...)
}

func (i image) rados(ctx context.Context, args ...string) ([]byte, error) {
	return i.run(ctx, "rados", append([]string{"--pool=" + i.Settings["pool"]}, args...)...)
}

// classifyError gives a tool's failure a kind and a remedy. It matches the text, since rbd has
// the same exit status for a missing image, a missing pool and a monitor that does not resolve.
func (i image) classifyError(err error) error {
	if err == nil {
		return nil
	}
	switch {
	case cephconn.IsDenied(err):
		return backends.ErrDenied.Errorf("Ceph refuses client.%s; check its key, and that it has the profile rbd on pool %s: %w", i.Settings["user"], i.Settings["pool"], err)
	case cephconn.Says(err, "timed out", "couldn't connect", "failed to fetch mon config", "error connecting"):
		return backends.ErrUnavailable.Errorf("Ceph at %s does not answer; try again when it is up: %w", i.Settings["monitors"], err)
	case cephconn.Says(err, "error opening pool"):
		return backends.ErrUnavailable.Errorf("Ceph has no pool %s; create it, or correct pool.yaml: %w", i.Settings["pool"], err)
	case host.ExitStatus(err) == statusNoEntry && cephconn.Says(err, "error opening image", "delete error"):
		return backends.ErrNotFound.Errorf("Ceph has no image %s in pool %s", i.name, i.Settings["pool"])
	}
	return err
}

package rbd

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

// mapper makes a block device of one image.
type mapper interface {
	// find returns the image's device, or "" if it has none. It asks only the kernel, so it works while Ceph is down.
	find() (device string, err error)
	create(ctx context.Context) (device string, err error)

	// remove undoes create, even a partial one. device is what find returned.
	remove(ctx context.Context, device string) error

	// resize enlarges the image and, if it is mapped, waits until the device has the new size.
	resize(ctx context.Context, size int64) error
}

func (i image) mapper(state nodestate.State) mapper {
	switch state.Via {
	case "nbd":
		return nbdMapper{i}
	case "fuse":
		return fuseMapper{i}
	}
	return kernelMapper{i, state.ID}
}

func (i image) spec() string { return i.Settings["pool"] + "/" + i.name }

func readAttribute(dir, name string) string {
	value, _ := os.ReadFile(filepath.Join(dir, name)) // the device may be going
	return strings.TrimSpace(string(value))
}

// findIn returns the name of the first directory that matches.
func findIn(pattern string, matches func(dir string) bool) (string, error) {
	dirs, err := filepath.Glob(pattern)
	if n := slices.IndexFunc(dirs, matches); n >= 0 {
		return filepath.Base(dirs[n]), nil
	}
	return "", err
}

func devicePath(prefix, name string) string {
	if name == "" {
		return ""
	}
	return "/dev/" + prefix + name
}

// resizeAndAwait resizes the image, and waits for its device, which Ceph notifies of the change.
func resizeAndAwait(ctx context.Context, i image, m mapper, size int64) error {
	device, err := m.find()
	if err = errors.Join(err, i.resize(ctx, size)); err != nil || device == "" {
		return err
	}
	f, err := os.Open(device)
	if err != nil {
		return err
	}
	defer f.Close()
	return host.Poll(ctx, func() (bool, error) {
		now, err := f.Seek(0, io.SeekEnd)
		return now >= size, err
	})
}

type kernelMapper struct {
	image

	// id is Ceph's ID for the image. It tells it from an image of the same name in another cluster.
	id string
}

func (m kernelMapper) find() (string, error) {
	number, err := findIn("/sys/bus/rbd/devices/*", func(dir string) bool {
		return readAttribute(dir, "name") == m.name && readAttribute(dir, "pool") == m.Settings["pool"] &&
			readAttribute(dir, "image_id") == m.id && readAttribute(dir, "current_snap") == "-"
	})
	return devicePath("rbd", number), err
}

// With noudev the tool does not wait for udev, which a node may not run.

func (m kernelMapper) create(ctx context.Context) (string, error) {
	device, err := m.rbd(ctx, "device", "map", strings.TrimSuffix("--options=noudev,"+m.Settings["mapOptions"], ","), m.name)
	if err != nil && !errors.As(err, new(backends.Failure)) {
		err = backends.ErrUnavailable.Errorf("the kernel cannot map the image; see dmesg, set ms_mode in mapOptions if Ceph speaks only msgr2, or set mapper to nbd or fuse: %w", err)
	}
	return strings.TrimSpace(string(device)), err
}

func (kernelMapper) remove(ctx context.Context, device string) (err error) {
	if device != "" {
		_, err = host.Command{Name: "rbd", Args: []string{"--conf=/dev/null", "device", "unmap", "--options=noudev", device}}.Run(ctx)
	}
	return err
}

func (m kernelMapper) resize(ctx context.Context, size int64) error {
	return resizeAndAwait(ctx, m.image, m, size)
}

type nbdMapper struct{ image }

func (m nbdMapper) server() host.Server {
	return host.Server{Tool: "rbd-nbd", Marks: []string{m.spec(), "--mon-host=" + m.Settings["monitors"]}}
}

func (m nbdMapper) find() (string, error) {
	name, err := findIn("/sys/block/nbd*", func(dir string) bool {
		return m.server().Is("/proc/" + readAttribute(dir, "pid"))
	})
	return devicePath("", name), err
}

func (m nbdMapper) create(ctx context.Context) (string, error) {
	cmd, err := m.command("rbd-nbd", "--foreground", "map", m.spec())
	if err != nil {
		return "", err
	}
	err = cmd.ServeLastingly(ctx, func() (bool, error) {
		device, err := m.find()
		return device != "", err
	})
	if err != nil {
		return "", backends.ErrUnavailable.Errorf("%w; check that `modprobe nbd` works, and that it has a device to spare", err)
	}
	return m.find()
}

func (m nbdMapper) remove(ctx context.Context, device string) (err error) {
	if device != "" {
		_, err = host.Command{Name: "rbd-nbd", Args: []string{"--conf=/dev/null", "unmap", device}}.Run(ctx)
	}
	if err == nil {
		m.server().End(ctx)
	}
	return err
}

func (m nbdMapper) resize(ctx context.Context, size int64) error {
	return resizeAndAwait(ctx, m.image, m, size)
}

// fuseMapper puts a loop device on the file that rbd-fuse makes of the image.
type fuseMapper struct{ image }

func (m fuseMapper) dir() string  { return m.states.MountDir(m.key) }
func (m fuseMapper) file() string { return filepath.Join(m.dir(), m.name) }

func (m fuseMapper) server() host.Server {
	return host.Server{Tool: "rbd-fuse", Marks: []string{m.dir()}}
}

func (m fuseMapper) find() (string, error) {
	// The kernel gives the path with its links resolved, and with more at its start if an earlier agent set the device up.
	parent, err := filepath.EvalSymlinks(filepath.Dir(m.dir()))
	if err != nil {
		return "", err
	}
	file := filepath.Join(parent, filepath.Base(m.dir()), m.name)
	for device, backing := range host.LoopFiles {
		if strings.HasSuffix(backing, file) {
			return device, nil
		}
	}
	return "", nil
}

func losetup(ctx context.Context, args ...string) (string, error) {
	output, err := host.Command{Name: "losetup", Args: args}.Run(ctx)
	return strings.TrimSpace(string(output)), err
}

func (m fuseMapper) create(ctx context.Context) (string, error) {
	if err := m.remove(ctx, ""); err != nil {
		return "", err
	}
	if err := host.MakeDir(m.dir()); err != nil {
		return "", err
	}
	// Programs that scan the loop devices, such as mount and e2fsck, ask for the attributes of each one's file. rbd-fuse
	// lists its images anew for each such request, and tells any other request meanwhile that the image does not exist.
	// So the kernel answers them from its cache.
	const cacheForYears = "attr_timeout=1000000000,entry_timeout=1000000000"
	cmd, err := m.command("rbd-fuse", "-f", "-o", cacheForYears, "-p", m.Settings["pool"], "-r", m.name, m.dir())
	if err != nil {
		return "", err
	}
	err = cmd.ServeLastingly(ctx, func() (bool, error) {
		_, err := os.Stat(m.file())
		return err == nil, host.IgnoreMissing(err)
	})
	if err != nil {
		return "", backends.ErrUnavailable.Errorf("%w; check that this node has /dev/fuse", err)
	}
	return losetup(ctx, "--find", "--show", m.file())
}

func (m fuseMapper) remove(ctx context.Context, device string) error {
	if device != "" {
		if _, err := losetup(ctx, "--detach", device); err != nil {
			return err
		}
	}
	if err := host.RemoveMountPoint(m.dir()); err != nil {
		return err
	}
	m.server().End(ctx)
	return nil
}

// resize extends the file that rbd-fuse serves, since rbd-fuse does not notice a resize by another client.
func (m fuseMapper) resize(ctx context.Context, size int64) error {
	device, err := m.find()
	if device == "" {
		return errors.Join(err, m.image.resize(ctx, size))
	}
	// Truncating the file would shrink an image that somebody else has grown further, so the size is checked first.
	info, err := m.info(ctx)
	if err != nil {
		return err
	}
	if err := os.Truncate(m.file(), max(size, info.Size)); err != nil {
		return err
	}
	host.Checkpoint("image-extended")
	_, err = losetup(ctx, "--set-capacity", device)
	return err
}

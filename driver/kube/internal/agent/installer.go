package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"stowage/backends"
	"stowage/driver/pool"
	"stowage/install"
)

// installer installs one pool's driver. It runs `stowage install` chrooted into the node's root, where the kubelet and
// the pool's data are visible.
type installer struct {
	*DaemonSet
	node, name, file string
	kind             backends.Kind

	// loadErr is the error from loading the pool's file, if any.
	loadErr error

	// program is the path of the build to install. It is empty until chooseProgram has run.
	program string
}

// Installed returns the path on the node of a pool's driver, or "" if it is not installed. root is where the node's
// root filesystem is mounted.
func Installed(root, pluginDir, name string) string {
	for _, dir := range []string{pluginDir, pool.CSIOnlyDir} {
		executable := filepath.Join(pool.DriverDir(dir, name), name)
		if f, err := OpenOnNode(root, executable); err == nil {
			f.Close()
			return executable
		}
	}
	return ""
}

// IsCSIOnly reports whether a driver is installed outside the kubelet's plugin directory, and so can serve only CSI.
func IsCSIOnly(executable string) bool {
	return filepath.Dir(filepath.Dir(executable)) == pool.CSIOnlyDir
}

// OpenOnNode opens a path on the node. It resolves absolute symlinks within the node's root, as the kubelet would, and
// not within the container's.
func OpenOnNode(root, path string) (*os.File, error) {
	top, err := os.Open(root)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	for {
		fd, err := unix.Openat2(int(top.Fd()), path, &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		if err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		if !errors.Is(err, unix.EAGAIN) { // EAGAIN means that a mount or rename raced with the lookup
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// selection says whether this node matches the labels in a pool's `nodes` setting.
type selection int

const (
	selectionUnknown selection = iota // the node's labels have not been fetched from the API server
	nodeSelected
	nodeNotSelected
)

// sync installs or upgrades the driver if the node is selected for the pool, or already has the driver. It returns the
// driver's path. After a failure that is the path of the previously installed driver, if any.
func (i *installer) sync(ctx context.Context, c selection) (executable string, isSelected bool, err error) {
	executable = Installed(i.Root, i.PluginDir, i.name)
	if _, err := os.Stat(i.file); errors.Is(err, fs.ErrNotExist) && i.loadErr == nil {
		return executable, false, nil // the pool has been removed from the ConfigMap
	}
	if i.loadErr != nil || c != nodeSelected && executable == "" {
		return executable, c == nodeSelected, i.loadErr
	}
	removed, err := i.Status.UnlessRemoved(ctx, i.name, func() error {
		installed, err := i.run(ctx, c)
		if err == nil {
			executable = installed
		}
		return err
	})
	if removed {
		return "", false, nil
	}
	return executable, c == nodeSelected, err
}

// run executes `stowage install`. It passes the container's files as open descriptors, because they have no path inside
// the chroot.
func (i *installer) run(ctx context.Context, c selection) (executable string, err error) {
	if err := i.chooseProgram(ctx); err != nil {
		return "", err
	}
	inputs := []string{i.program, i.file}
	args := []string{"--pool=/proc/self/fd/4", "install", "--plugin-dir=" + i.PluginDir, "--node=" + i.node, "-o=json"}
	// A pool that was added to the ConfigMap alone has no Secret mounted.
	if credentials := filepath.Join(i.Credentials, i.name); isDir(credentials) {
		inputs, args = append(inputs, credentials), append(args, "--credentials=/proc/self/fd/5")
	}
	if restic := filepath.Join(i.Programs, "restic"); unix.Access(restic, unix.X_OK) == nil {
		if spec, err := pool.Load(i.file); err == nil && spec.Backup != nil {
			inputs, args = append(inputs, restic), append(args, "--restic=/proc/self/fd/"+strconv.Itoa(3+len(inputs)))
		}
	}
	if c != selectionUnknown {
		args = append(args, "--no-new-volumes="+strconv.FormatBool(c == nodeNotSelected))
	}
	cmd := Command(ctx, i.Root, "/proc/self/fd/3", args...)
	for _, input := range inputs {
		f, err := os.Open(input)
		if err != nil {
			return "", err
		}
		defer f.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, f)
	}
	result, err := RunJSON[struct {
		Outcome   install.Outcome
		PluginDir install.PluginDir
	}](cmd)
	if err != nil {
		return "", err
	}
	if result.Outcome != install.Unchanged {
		klog.Infof("The driver of pool %s is %s in %s: %s", i.name, result.Outcome, result.PluginDir.Path, result.PluginDir.Reason)
	}
	return filepath.Join(pool.DriverDir(result.PluginDir.Path, i.name), i.name), nil
}

// chooseProgram selects the smallest build that includes the pool's backend.
func (i *installer) chooseProgram(ctx context.Context) (err error) {
	if i.program == "" {
		i.program, err = install.SmallestBuild(ctx, i.Programs, i.kind.Name)
	}
	return err
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

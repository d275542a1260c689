package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"stowage/backends"
	"stowage/driver/pool"
	"stowage/install"
)

// installer runs the driver's own installer inside the node's root, where it
// finds the kubelet and the pool's data.
type installer struct {
	*DaemonSet
	node, name, file string
	kind             backends.Kind

	// loadErr is why the pool's file cannot be used.
	loadErr error

	// program is the build that is installed, once it has been chosen.
	program string
}

// Installed returns the path on the node of a pool's driver, or nothing if the node has none.
// root is where the node's root is mounted.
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

// IsCSIOnly reports whether an installed driver is where the kubelet does not see it.
func IsCSIOnly(executable string) bool {
	return filepath.Dir(filepath.Dir(executable)) == pool.CSIOnlyDir
}

// OpenOnNode follows absolute links within the node's root, as the kubelet does, and not into the container's.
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
		if !errors.Is(err, unix.EAGAIN) { // which means that something was mounted or renamed meanwhile
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// choice is whether a node has a pool's labels.
type choice int

const (
	unknown choice = iota // there is no API server to ask
	chosen
	passedOver
)

// sync installs or upgrades the driver where the node is chosen, or has it already.
// It returns the driver, which after a failure is the one that was there before.
func (i *installer) sync(ctx context.Context, c choice) (executable string, isChosen bool, err error) {
	executable = Installed(i.Root, i.PluginDir, i.name)
	if _, err := os.Stat(i.file); errors.Is(err, fs.ErrNotExist) && i.loadErr == nil {
		return executable, false, nil // it has been taken out of the ConfigMap
	}
	if i.loadErr != nil || c != chosen && executable == "" {
		return executable, c == chosen, i.loadErr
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
	return executable, c == chosen, err
}

// run passes the container's files as open descriptors, since they cannot be named from the node's root.
func (i *installer) run(ctx context.Context, c choice) (executable string, err error) {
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
	if c != unknown {
		args = append(args, "--no-new-volumes="+strconv.FormatBool(c == passedOver))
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
	result, err := Ask[struct {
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

// chooseProgram takes the smallest build that has the pool's backend.
func (i *installer) chooseProgram(ctx context.Context) error {
	if i.program != "" {
		return nil
	}
	lite := filepath.Join(i.Programs, "stowage-lite")
	build, err := Ask[struct{ Backends []string }](Command(ctx, "", lite, "version", "-o=json"))
	if err != nil {
		return err
	}
	if i.program = lite; !slices.Contains(build.Backends, i.kind.Name) {
		i.program = filepath.Join(i.Programs, "stowage")
	}
	return nil
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

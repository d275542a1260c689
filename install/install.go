// Package install puts a pool's driver into a kubelet's plugin directory.
//
// A running kubelet calls whatever appears there, at once, but ignores names
// that start with a dot. So all is written under such a name, and then renamed.
package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// Outcome is what an installation or a removal did.
type Outcome string

// The outcomes.
const (
	Installed   Outcome = "installed"
	Upgraded    Outcome = "upgraded"
	Unchanged   Outcome = "unchanged"
	Uninstalled Outcome = "uninstalled"
)

// file is a file that the installer writes.
type file struct {
	name string
	data []byte
	mode fs.FileMode
}

// Options are those of an installation.
type Options struct {
	// Executable is copied into PluginDir, as the driver.
	Executable, PluginDir string

	// Credentials, if set, is a directory for [Credentials].
	Credentials string

	// NewStorage accepts that the pool's disk or storage is empty, or has been replaced.
	NewStorage bool

	// Restic, if set, is the path of restic, which is copied beside the driver. If it is not set, an earlier copy is
	// removed.
	Restic string
}

// Install installs or upgrades the pool's driver, with a copy of executable.
func Install(ctx context.Context, p pool.Pool, executable, pluginDir string) (Outcome, error) {
	return With(ctx, p, Options{Executable: executable, PluginDir: pluginDir})
}

// With is Install with more options. An installation that it refuses has changed nothing.
func With(ctx context.Context, p pool.Pool, o Options) (Outcome, error) {
	files, err := driverFiles(p, o.Executable)
	if err != nil {
		return "", err
	}
	if o.Restic != "" {
		restic, err := os.ReadFile(o.Restic)
		if err != nil {
			return "", backends.ErrInvalid.Errorf("cannot read restic: %w", err)
		}
		files = append(files, file{pool.ResticFile, restic, 0o755})
	}
	var credentials []file
	if o.Credentials != "" {
		if credentials, err = readCredentials(o.Credentials); err != nil {
			return "", err
		}
	}
	if dir := dirMissingFromKubelet(p, o.PluginDir); dir != "" {
		return "", fmt.Errorf("%w; %s", missingDirError(dir), missingDirRemedy)
	}
	if err := os.MkdirAll(o.PluginDir, 0o755); err != nil {
		return "", explainReadOnly(err, o.PluginDir)
	}
	unlock, err := lockPool(ctx, o.PluginDir, p.Name)
	if err != nil {
		return "", explainReadOnly(err, o.PluginDir)
	}
	defer unlock()

	next := engine.Installation{Pool: p, DriverDir: pool.DriverDir(o.PluginDir, p.Name), NewStorage: o.NewStorage}
	err = host.CheckDir(next.DriverDir)
	if host.IgnoreMissing(err) != nil {
		return "", err
	}
	isFirst := err != nil
	// An installed pool.yaml that cannot be read is ignored, because installing again is how it is mended.
	if current, err := installedPool(next.DriverDir); !isFirst && err == nil {
		next.Current = &current
	}
	bind, err := next.Check(ctx)
	if err != nil {
		return "", err
	}
	fill := func(dir string) (Outcome, error) {
		if err := bind(dir); err != nil {
			return "", err
		}
		if err := storeCredentials(p, credentials); err != nil {
			return "", err
		}
		if copied := filepath.Join(dir, pool.ResticFile); o.Restic == "" && unix.Access(copied, unix.F_OK) == nil {
			if err := os.Remove(copied); err != nil {
				return "", err
			}
		}
		return replace(dir, files)
	}
	outcome := Installed
	if isFirst {
		err = create(next.DriverDir, p.Name, fill)
	} else {
		outcome, err = fill(next.DriverDir)
	}
	return outcome, explainReadOnly(err, o.PluginDir)
}

// lockPool keeps out other installations of the same pool. It does not lock the whole plugin directory, because a pool
// whose disk hangs would then keep the others from being installed.
func lockPool(ctx context.Context, pluginDir, name string) (unlock func(), err error) {
	// A read-only directory needs no lock, since nobody can write to it. It may hold the right driver already.
	if isWritable := unix.Access(pluginDir, unix.W_OK) == nil; !isWritable {
		return func() {}, nil
	}
	lock, err := host.LockNewDir(ctx, hidden(pool.DriverDir(pluginDir, name))+".lock")
	return func() { host.RemoveLockDir(lock) }, err
}

func driverFiles(p pool.Pool, executable string) ([]file, error) {
	program, err := os.ReadFile(executable)
	if err != nil {
		return nil, err
	}
	text, err := p.Text()
	// The program is replaced first, because a newer driver reads an older pool.yaml, but not the reverse.
	return []file{{p.Name, program, 0o755}, {pool.FileName, text, 0o644}}, err
}

// explainReadOnly adds advice to an error that a read-only plugin directory has caused. It leaves other errors as they
// are, including those of the pool's own disk.
func explainReadOnly(err error, pluginDir string) error {
	if errors.Is(err, unix.EROFS) && unix.Access(pluginDir, unix.W_OK) != nil {
		return backends.ErrUnavailable.Errorf("%s is on a read-only filesystem; set the kubelet's volumePluginDir to a writable place, such as /var/lib/kubelet/volumeplugins, restart it, and install again; or, in a cluster, give the pool `csi: true`", pluginDir)
	}
	return err
}

func hidden(dir string) string { return filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)) }

// create has fill write a new driver's directory under a hidden name, and then renames it into place.
func create(dir, program string, fill func(dir string) (Outcome, error)) error {
	draft := hidden(dir)
	if err := host.IgnoreMissing(host.CheckDir(draft)); err != nil {
		return err
	}
	if err := os.MkdirAll(draft, 0o755); err != nil {
		return err
	}
	if _, err := fill(draft); err != nil {
		_ = removeDriverDir(draft, program)
		return err
	}
	if err := os.Rename(draft, dir); err != nil {
		return err
	}
	return host.Sync(filepath.Dir(dir))
}

// replace writes the files into dir. It skips one that is right already, because every change makes the kubelet load
// the driver again.
func replace(dir string, files []file) (Outcome, error) {
	outcome := Unchanged
	for _, f := range files {
		if f.isIn(dir) {
			continue
		}
		if err := host.ReplaceFile(filepath.Join(dir, f.name), f.data, f.mode); err != nil {
			return "", err
		}
		outcome = Upgraded
	}
	return outcome, host.Sync(dir)
}

func (f file) isIn(dir string) bool {
	path := filepath.Join(dir, f.name)
	if info, err := os.Lstat(path); err != nil || info.Mode() != f.mode || info.Size() != int64(len(f.data)) {
		return false
	}
	current, err := os.ReadFile(path)
	return err == nil && bytes.Equal(current, f.data)
}

// installedPool returns the pool that the driver in dir serves.
func installedPool(dir string) (pool.Pool, error) {
	if _, err := os.Lstat(filepath.Join(dir, pool.FileName)); errors.Is(err, fs.ErrNotExist) {
		return pool.Search{PluginDir: func() (string, error) { return filepath.Dir(dir), nil }}.Find()
	}
	return pool.Load(filepath.Join(dir, pool.FileName))
}

// Uninstall removes a pool's driver, unless one of its volumes is mounted: a
// pod cannot stop without it. It never touches the pool's data.
func Uninstall(ctx context.Context, name, pluginDir string) (Outcome, error) {
	dir := pool.DriverDir(pluginDir, name)
	if err := host.CheckDir(dir); err != nil {
		return Unchanged, host.IgnoreMissing(err)
	}
	unlock, err := lockPool(ctx, pluginDir, name)
	if err != nil {
		return "", explainReadOnly(err, pluginDir)
	}
	defer unlock()
	if err := host.CheckDir(dir); err != nil { // another call may have removed it meanwhile
		return Unchanged, host.IgnoreMissing(err)
	}
	p, err := installedPool(dir)
	if err != nil {
		return "", fmt.Errorf("cannot tell whether volumes are mounted: %w", err)
	}
	e, err := engine.New(p, nil)
	if err != nil {
		return "", err
	}
	if err := e.RequireUnmounted(); err != nil {
		return "", err
	}
	if err := dropCaches(ctx, p); err != nil {
		return "", err
	}
	return Uninstalled, removeDriverDir(dir, name)
}

// dropCaches removes what the backend keeps on the node for later calls, since there will be none.
func dropCaches(ctx context.Context, p pool.Pool) error {
	backend, err := p.Backend(nil)
	if dropper, ok := backend.(backends.CacheDropper); ok && err == nil {
		return dropper.DropCaches(ctx)
	}
	return err
}

// removeDriverDir removes a driver's directory, starting with the program. A program that was left without its
// pool.yaml would serve the built-in pool.
func removeDriverDir(dir, program string) error {
	for _, name := range []string{program, pool.FileName, pool.IdentityFile, pool.AgentFile, pool.ResticFile} {
		for _, file := range []string{name, host.DraftName(name)} {
			if err := host.IgnoreMissing(os.Remove(filepath.Join(dir, file))); err != nil {
				return err
			}
		}
	}
	return host.IgnoreMissing(os.Remove(dir))
}

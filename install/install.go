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

// file is one that the installer writes.
type file struct {
	name string
	data []byte
	mode fs.FileMode
}

// Install installs or upgrades the pool's driver, with a copy of executable.
func Install(ctx context.Context, p pool.Pool, executable, pluginDir string) (outcome Outcome, err error) {
	defer func() {
		if errors.Is(err, unix.EROFS) {
			err = backends.ErrUnavailable.Errorf("%s is on a read-only filesystem; set the kubelet's volumePluginDir to a writable place, such as /var/lib/kubelet/volumeplugins, restart it, and install again", pluginDir)
		}
	}()
	program, err := os.ReadFile(executable)
	if err != nil {
		return "", err
	}
	text, err := p.Text()
	if err != nil {
		return "", err
	}
	// The program goes first: a newer one reads an older pool, but not the reverse.
	files := []file{{p.Name, program, 0o755}, {pool.FileName, text, 0o644}}

	if err := os.MkdirAll(pluginDir, 0o755); err != nil {
		return "", err
	}
	lock, err := host.LockDir(ctx, pluginDir)
	if err != nil {
		return "", err
	}
	defer lock.Close()

	dir := pool.DriverDir(pluginDir, p.Name)
	if err := host.CheckDir(dir); errors.Is(err, fs.ErrNotExist) {
		return Installed, create(dir, files)
	} else if err != nil {
		return "", err
	}
	if err := checkSameStorage(ctx, dir, p); err != nil {
		return "", err
	}
	return replace(dir, files)
}

func hidden(dir string) string { return filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)) }

func create(dir string, files []file) error {
	draft := hidden(dir)
	if err := host.IgnoreMissing(host.CheckDir(draft)); err != nil {
		return err
	}
	if err := os.MkdirAll(draft, 0o755); err != nil {
		return err
	}
	if _, err := replace(draft, files); err != nil {
		_ = removeDriverDir(draft, files[0].name)
		return err
	}
	if err := os.Rename(draft, dir); err != nil {
		return err
	}
	return host.Sync(filepath.Dir(dir))
}

// replace leaves alone a file that is right already, since every change makes
// the kubelet load the driver again.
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
		return pool.Search{}.Find()
	}
	return pool.Load(filepath.Join(dir, pool.FileName))
}

// checkSameStorage refuses an upgrade after which the driver would not find
// the volumes that it has now. To their pods that would be data loss.
func checkSameStorage(ctx context.Context, dir string, next pool.Pool) error {
	current, err := installedPool(dir)
	if err != nil || current.Dir() == next.Dir() && current.Kind.Name == next.Kind.Name {
		return nil //nolint:nilerr // replacing a broken pool.yaml is how it is mended
	}
	e, err := engine.New(current, nil)
	if err != nil {
		return err
	}
	volumes, err := e.Contents(ctx)
	if len(volumes) > 0 {
		return backends.ErrConflict.Errorf("the installed pool %q (backend %s, root %s) has volumes, such as %q, that it would lose sight of; keep its backend and root, give the new pool another name, or move or remove the volumes first",
			current.Name, current.Kind.Name, current.Root, volumes[0].Labels.Name)
	}
	return err
}

// Uninstall removes a pool's driver, unless one of its volumes is mounted: a
// pod cannot stop without it. It never touches the pool's data.
func Uninstall(ctx context.Context, name, pluginDir string) (Outcome, error) {
	lock, err := host.LockDir(ctx, pluginDir)
	if err != nil {
		return Unchanged, host.IgnoreMissing(err)
	}
	defer lock.Close()

	dir := pool.DriverDir(pluginDir, name)
	if err := host.CheckDir(dir); err != nil {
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
	return Uninstalled, removeDriverDir(dir, name)
}

// removeDriverDir removes the program first. Without its pool.yaml it would
// serve the built-in pool.
func removeDriverDir(dir, program string) error {
	for _, name := range []string{program, pool.FileName, host.DraftName(program), host.DraftName(pool.FileName), ""} {
		if err := host.IgnoreMissing(os.Remove(filepath.Join(dir, name))); err != nil {
			return err
		}
	}
	return nil
}

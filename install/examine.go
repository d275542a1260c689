package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// Examine compares what the kubelet would run for a pool with this program, which has the given version.
func Examine(ctx context.Context, p pool.Pool, pluginDir PluginDir, version string) []backends.Finding {
	dir := pool.DriverDir(pluginDir.Path, p.Name)
	reinstall := "run `stowage install`"
	if p.File != "" {
		reinstall = "run `stowage --pool " + p.File + " install`"
	}
	finding := func(severity backends.Severity, format string, args ...any) []backends.Finding {
		return []backends.Finding{{Check: "installation", Subject: dir, Severity: severity, Problem: fmt.Sprintf(format, args...), Remedy: reinstall}}
	}
	isCSIOnly := p.CSI && pluginDir.Path == pool.CSIOnlyDir
	if watched, _ := FindPluginDir("/"); !isCSIOnly && watched.isFromKubelet && host.FollowLinks(watched.Path) != host.FollowLinks(pluginDir.Path) {
		return []backends.Finding{{
			Check: "installation", Subject: dir, Severity: backends.Fault,
			Problem: fmt.Sprintf("the kubelet watches another directory, %s (%s), so pods will fail with \"no volume plugin matched\"", watched.Path, watched.Reason),
			Remedy:  "leave out the plugin directory that was given, or correct it, and install again",
		}}
	}
	if missing := dirMissingFromKubelet(p, pluginDir.Path); missing != "" {
		return backends.Trouble("installation", dir, missingDirError(missing), missingDirRemedy)
	}
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		severity := backends.Fault
		if pluginDir.isGuess {
			severity = backends.Warning // the machine may have no kubelet
		}
		return finding(severity, "the driver is not installed there (%s)", pluginDir.Reason)
	}
	installed, err := installedPool(dir)
	if err != nil {
		return finding(backends.Fault, "its pool is broken: %v", err)
	}
	if installed.Dir() != p.Dir() || installed.Kind.Name != p.Kind.Name {
		return finding(backends.Warning, "it serves the backend %s in %s, and not the pool that was examined", installed.Kind.Name, installed.Dir())
	}
	driver, err := describeBuild(ctx, filepath.Join(dir, p.Name))
	if err != nil {
		return finding(backends.Fault, "the driver does not run: %v", err)
	}
	if driver.Version != version {
		return finding(backends.Warning, "the driver has version %s, and this program %s", driver.Version, version)
	}
	return nil
}

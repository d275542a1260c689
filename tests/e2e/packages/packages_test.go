//go:build e2e

// Package packages installs Stowage as its users do, on a system that has nothing else.
package packages

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-packages")})
}

// inCleanRoot runs a script in a copy of a Debian with nothing added. It has the built programs at /mnt.
func inCleanRoot(t *testing.T) (root string, run func(script string) string) {
	root = sandbox.Dir(t)
	harness.Run(t, "cp", "-a", harness.Tool("debian")+"/.", root)
	harness.Run(t, "sh", "-ec", `mount --bind "$0" "$0"; cd "$0"; for dir in dev proc sys; do mount --bind --make-private /$dir $dir; done; mount --bind -o ro "$1" mnt`, root, harness.Program(""))
	t.Cleanup(func() { harness.Run(t, "umount", "--recursive", root) })
	return root, func(script string) string {
		t.Helper()
		return harness.Run(t, "chroot", root, "env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "sh", "-ec", script)
	}
}

const (
	installedDriver = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/stowage~local/local"
	data            = ` '{"name": "data", "size": "16Mi"}'`
)

func TestAPackageInstallsTheBuiltInPoolAndItsRemovalKeepsTheData(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "rpm")
	for _, format := range []string{"deb", "rpm"} {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			root, run := inCleanRoot(t)
			files, _ := filepath.Glob(harness.Program("packages/*." + format))
			require.Len(t, files, 1)
			install := func() { run("dpkg --install /mnt/packages/*.deb") }
			remove := func() { run("dpkg --purge stowage") }
			if format == "rpm" {
				// What it depends on is there, but unknown to rpm.
				rpm := func(args ...string) { harness.Run(t, append([]string{"rpm", "--root", root, "--nodeps"}, args...)...) }
				install, remove = func() { rpm("--upgrade", "--replacepkgs", files[0]) }, func() { rpm("--erase", "stowage") }
			}

			install()
			run("echo 'settings: {keepFree: 0}' >>" + filepath.Dir(installedDriver) + "/pool.yaml")
			run(installedDriver + " provision" + data + "; " + installedDriver + " mount /srv" + data + "; echo kept >/srv/file")
			require.FileExists(t, root+"/usr/share/bash-completion/completions/stowage")
			install() // an upgrade, under a mounted volume
			remove()
			require.NoFileExists(t, root+"/usr/bin/stowage")
			run(installedDriver + " unmount /srv")

			install()
			remove()
			require.NoDirExists(t, root+filepath.Dir(installedDriver))
			install()
			require.Equal(t, "kept", run("stowage mount /srv"+data+" >/dev/null; cat /srv/file; stowage unmount /srv >/dev/null"))
		})
	}
}

func TestAFreshCloneAndTheArchiveEachServeAVolume(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "zsh")
	root, run := inCleanRoot(t)
	run("cd /mnt/packages; sha256sum --check SHA256SUMS; tar -C /opt -xf *.tar.gz; cp -R /mnt/installed/usr /")
	run("printf 'name: local\nbackend: image\nsettings: {keepFree: 0}\n' >/pool.yaml")
	for _, program := range []string{"stowage", "/opt/stowage-*/stowage-lite"} {
		driver := program + " --pool /pool.yaml"
		run(driver + " provision" + data + "; " + driver + " mount /srv" + data + "; mountpoint /srv; " + driver + " unmount /srv; " + driver + " delete" + data)
	}
	run("kubectl-stowage --help")
	require.Contains(t, harness.Run(t, "zsh", "-fc", `fpath=($0); autoload _stowage; compadd() { echo $@; }; words=(stowage snapshot ''); CURRENT=3; _stowage`,
		root+"/usr/local/share/zsh/site-functions"), "create ls rm")
}

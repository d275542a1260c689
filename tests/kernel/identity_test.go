package kernel

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/sandbox"
)

// site is a pool whose root is on a disk that can come and go. admin has the
// pool's file, and the embedded driver is the installed one.
type site struct {
	driver
	admin driver
}

func newSite(t *testing.T, d driver) site {
	s := site{admin: driver{d.With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))}}
	s.driver = driver{d.installed().With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))}
	require.NoError(t, os.Mkdir(d.Root, 0o755))
	t.Cleanup(func() { _ = unix.Unmount(d.Root, unix.MNT_DETACH) })
	s.plug("first")
	return s
}

// plug mounts a disk at the pool's root, in the place of any other.
func (s site) plug(disk string) {
	s.unplug()
	require.NoError(s.T, os.MkdirAll(s.Path(disk), 0o755))
	require.NoError(s.T, unix.Mount(s.Path(disk), s.Root, "", unix.MS_BIND, ""))
}

func (s site) unplug() { _ = unix.Unmount(s.Root, unix.MNT_DETACH) }

// asReleased leaves the installation as a driver with no identities made it.
func (s site) asReleased() {
	require.NoError(s.T, os.Remove(s.Path("plugins/stowage~local/.identity.json")))
	require.NoError(s.T, os.Remove(s.PoolPath("identity.json")))
}

// requireRefused holds every caller to the cause, and to writing nothing.
func (s site) requireRefused(cause string) {
	s.T.Helper()
	before := run(s.T, "find", s.Root)
	for _, args := range [][]string{
		{"provision", named("new", "size", "4Mi")}, {"delete", named("data")}, {"mount", s.Path("m"), named("data")},
		{"mount", s.Path("m"), fromPod("shop", "state", "size", "4Mi")}, {"expandfs", named("data"), "", "", "32Mi", "16Mi"},
		{"ls", "-ojson"}, {"df", "-ojson"}, {"describe", "data", "-ojson"}, {"rm", "data", "-ojson"}, {"snapshot", "ls", "-ojson"}, {"grant", "data", "shop", "-ojson"},
	} {
		require.Contains(s.T, s.Fails("Unavailable", args...), cause)
	}
	require.Error(s.T, s.Command("gc").Run())
	require.Contains(s.T, s.Doctor(), "fault identity")
	s.OK("init")
	s.Unmount(s.Path("m"))
	require.Equal(s.T, before, run(s.T, "find", s.Root))
}

func (s site) requireInstallRefused() {
	s.T.Helper()
	before := run(s.T, "find", s.Root)
	credentials := filepath.Dir(s.WriteFile("secret/key", "new"))
	s.admin.Fails("Unavailable", "install", "--credentials", credentials, "-ojson")
	require.Equal(s.T, before, run(s.T, "find", s.Root))
}

func TestAPoolWithoutItsOwnDiskIsRefused(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		s := newSite(t, d)
		s.admin.Text("install")
		s.Seed()
		dir := s.Mount("m", named("data"))

		s.unplug()
		s.requireRefused("mount the disk that holds " + s.Root)
		require.Empty(t, sandbox.Mounts(t, dir), "its pod has stopped")
		s.admin.Fails("Unavailable", "ls", "-ojson")
		s.admin.Fails("Unavailable", "uninstall", "-ojson")
		s.requireInstallRefused()

		s.plug("second")
		s.requireRefused("--new-storage")
		s.requireInstallRefused()
		s.admin.Text("install", "--new-storage")
		s.OK("provision", named("later", "size", "4Mi"))

		s.plug("first")
		s.requireRefused("swapped")
		s.requireInstallRefused()
		s.admin.Text("install", "--new-storage")
		require.Equal(t, []string{"data"}, s.Names())
		s.Text("gc")
		s.RequireSeed()
	})
}

func TestAPoolWhoseFileIsEditedIsRefused(t *testing.T) {
	s := newSite(t, newDriver(t, imagePool))
	s.admin.Text("install")
	s.Seed()
	const installed = "plugins/stowage~local/pool.yaml"
	for cause, text := range map[string]string{
		`was made as "local"`:  "name: other\nbackend: image\nroot: " + s.Root,
		"backend was image":    "name: local\nbackend: dir\ninline: {}\nroot: " + s.Root,
		"change the root back": "name: local\nbackend: image\nroot: " + s.Path("elsewhere"),
	} {
		s.WriteFile(installed, text)
		s.requireRefused(cause)
		require.NoDirExists(t, s.Path("elsewhere"))
	}
	require.NoError(t, os.Remove(s.Path(installed)))
	require.Contains(t, s.Fails("Invalid", "delete", named("data")), "pool.yaml", "it is not the built-in pool")
	s.admin.Text("install")
	s.RequireSeed()
}

func TestAPoolCanMoveButNotBeRenamed(t *testing.T) {
	t.Parallel()
	for _, isReleased := range []bool{false, true} {
		s := newSite(t, newLoneDriver(t, imagePool))
		s.admin.Text("install")
		s.Seed()
		if isReleased {
			s.asReleased()
		}
		moved := s.admin.With("STOWAGE_ROOT=" + s.Path("moved"))
		moved.Fails("Conflict", "install", "-ojson")
		moved.Fails("Conflict", "install", "--new-storage", "-ojson")

		run(t, "sh", "-ec", `mkdir "$1"; mv "$0/local" "$1/other"`, s.Root, s.Path("moved"))
		renamed := moved.With("STOWAGE_POOL=" + s.WriteFile("renamed.yaml", "name: other\n"+imagePool))
		require.Contains(t, renamed.Fails("Unavailable", "install", "--new-storage", "-ojson"), "old name")
		if !isReleased {
			moved.Fails("Unavailable", "install", "-ojson")
		}

		require.NoError(t, os.Rename(s.Path("moved/other"), s.Path("moved/local")))
		moved.Text("install")
		s.RequireSeed()
	}
}

func TestAReleasedPoolGetsItsIdentityUnasked(t *testing.T) {
	t.Parallel()
	for name, upgrade := range map[string]func(site){
		"by install":    func(s site) { s.admin.Text("install") },
		"by first call": func(s site) { s.RequireSeed() },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, newDriver(t, imagePool))
			s.admin.Text("install")
			s.Seed()
			s.asReleased()

			s.unplug()
			s.requireRefused("as if its disk were not mounted")
			s.requireInstallRefused()
			// The older driver made a directory for its log on the disk beneath.
			require.NoError(t, os.Mkdir(s.PoolPath(), 0o700))
			s.admin.Text("install")
			require.NoFileExists(t, s.PoolPath("identity.json"))

			s.plug("first")
			upgrade(s)
			s.plug("second")
			s.requireRefused("is not in")
			s.plug("first")
			s.RequireSeed()
		})
	}
}

func TestTheVolumesMayHaveADiskOfTheirOwn(t *testing.T) {
	s := newSite(t, newDriver(t, dirPool))
	require.NoError(t, os.MkdirAll(s.PoolPath("volumes"), 0o700))
	require.NoError(t, unix.Mount("tmpfs", s.PoolPath("volumes"), "tmpfs", 0, ""))
	s.admin.Text("install")
	s.Seed()
	require.NoError(t, unix.Unmount(s.PoolPath("volumes"), unix.MNT_DETACH))
	s.requireRefused("is not in")
}

func TestAFirstInstallWaitsForTheDiskInFstab(t *testing.T) {
	s := newSite(t, newLoneDriver(t, imagePool)) // its copies of the mount table would hold other tests' volumes
	s.WriteFile("etc/fstab", "# data\n/dev/sda1 / ext4 defaults 0 1\nUUID=1 "+s.Root+"/ ext4 nofail 0 2\nUUID=2 "+s.Root+"-other ext4 nofail 0 2\n")
	admin := s.admin.Under("/usr/bin/unshare", "--mount", "/bin/sh", "-ec", `mount --bind "$0" /etc; exec "$@"`, s.Path("etc"))
	s.unplug()
	require.Contains(t, admin.Fails("Unavailable", "install", "-ojson"), s.Root+", which is in /etc/fstab")
	require.Empty(t, run(t, "find", s.Root, s.Path("plugins"), "-mindepth", "1"))
	s.plug("first")
	admin.Text("install")
}

func TestARefusedInstallKeepsTheCredentials(t *testing.T) {
	s := newSite(t, newDriver(t, imagePool))
	install := []string{"install", "-ojson", "--credentials", filepath.Dir(s.WriteFile("secret/key", "old"))}
	s.admin.Text(install...)
	s.Seed()
	s.WriteFile("secret/key", "new")
	s.admin.With("STOWAGE_POOL="+s.WriteFile("dir.yaml", "name: local\n"+dirPool)).Fails("Conflict", install...)
	require.Equal(t, "old", run(t, "cat", s.PoolPath("credentials/key")))
	s.admin.Text(install...)
	require.Equal(t, "new", run(t, "cat", s.PoolPath("credentials/key")))
}

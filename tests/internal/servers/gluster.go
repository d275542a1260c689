package servers

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// Gluster is one server. Its volume "gv0" has quotas on.
type Gluster struct {
	// daemon has a pid namespace, so that its bricks end with it.
	daemon *harness.Daemon
	dir    string
}

var gluster once[Gluster]

// GetGluster returns the server, which the first call starts.
func GetGluster(t testing.TB) *Gluster {
	t.Helper()
	sandbox.Need(t, "glusterd", "glusterfs")
	return gluster.get(t, func(t testing.TB) *Gluster {
		g := &Gluster{dir: sandbox.Dir(t), daemon: &harness.Daemon{
			Argv: []string{"unshare", "--pid", "--fork", "--mount-proc", "--propagation=slave", "sh", "-c", "glusterd --no-daemon --log-file=- & while :; do sleep 1d & wait; done"},
			Log:  harness.LogFile("glusterd"), Wrapped: true,
		}}
		g.Start(t)
		g.Create(t, "gv0")
		// With no timeouts, use is checked at every write.
		for _, setting := range [][]string{{"enable"}, {"soft-timeout", "0"}, {"hard-timeout", "0"}} {
			g.admin(t, append([]string{"volume", "quota", "gv0"}, setting...)...)
		}
		return g
	})
}

// Start starts the server again after Kill.
func (g *Gluster) Start(t testing.TB) {
	t.Helper()
	harness.Run(t, "sh", "-ec", "rm -rf /run/gluster /run/glusterd.socket; mkdir -p /run/gluster /var/log/glusterfs /var/lib/glusterd")
	g.daemon.Start(t)
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("sh", "-ec", `gluster volume list; ! gluster volume status 2>&1 | grep '^Brick .* N '`))
		return err
	})
}

// Kill ends the server and its bricks as a crash would.
func (g *Gluster) Kill(t testing.TB) {
	t.Helper()
	g.daemon.Kill(t)
}

// Signal signals the server and its bricks, which are all that its pid namespace holds.
func (g *Gluster) Signal(t testing.TB, signal string) {
	t.Helper()
	harness.Run(t, "nsenter", "--pid", fmt.Sprint("--target=", g.daemon.Pid(t)), "sh", "-c", "kill -s "+signal+" -- -1")
}

func (g *Gluster) admin(t testing.TB, args ...string) {
	t.Helper()
	harness.Run(t, append([]string{"gluster", "--mode=script"}, args...)...)
}

// Create makes and starts a volume, with quotas off.
func (g *Gluster) Create(t testing.TB, volume string) {
	t.Helper()
	g.admin(t, "volume", "create", volume, harness.HostIP+":"+g.Brick(volume), "force")
	g.admin(t, "volume", "start", volume)
}

// Set changes an option of a volume.
func (g *Gluster) Set(t testing.TB, volume, option, value string) {
	t.Helper()
	g.admin(t, "volume", "set", volume, option, value)
}

// Brick returns the directory in which the server keeps a volume's files.
func (g *Gluster) Brick(volume string) string { return filepath.Join(g.dir, volume) }

// Pool returns a pool.yaml without its name. settings holds further settings, in YAML's flow style.
func (g *Gluster) Pool(settings string) string {
	return fmt.Sprintf("backend: glusterfs\nsettings: {servers: [%s], %s}\n", harness.HostIP, settings)
}

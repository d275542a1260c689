package kernel

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
)

// installed returns the driver as the kubelet runs it.
func (d driver) installed() driver {
	d.Argv, d.Env = []string{d.Path("plugins/stowage~local/local")}, nil
	return d
}

func TestTheKubeletNeverSeesAPartialDriver(t *testing.T) {
	d := newDriver(t, imagePool+"attach: controller")
	stop, calls := make(chan struct{}), 0
	var kubelet sync.WaitGroup
	kubelet.Go(func() {
		for stopped := false; !stopped; {
			select {
			case <-stop:
				stopped = true
			default:
			}
			if _, err := os.Stat(d.Path("plugins/stowage~local")); err == nil {
				if reply := d.installed().Call("init"); !reply.Capabilities["attach"] {
					t.Errorf("init saw no pool.yaml: %s", reply.Output)
				}
				calls++
			}
		}
	})
	install := []string{"install", "--plugin-dir", d.Path("plugins")}
	require.Contains(t, d.Text(install...), "is installed")
	for range 10 {
		require.Contains(t, d.WithFault("none").Text(install...), "is upgraded")
		require.Contains(t, d.Text(install...), "is upgraded")
	}
	close(stop)
	kubelet.Wait()
	require.Positive(t, calls)
	require.Contains(t, d.Text(install...), "is unchanged")
	require.Equal(t, "stowage~local\n.identity.json\nlocal\npool.yaml\n", run(t, "sh", "-c", `ls -A "$0"; ls -A "$0"/*`, d.Path("plugins")))
}

func TestUninstallWaitsForMountsAndKeepsData(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Driver = d.With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))
	d.Text("install")
	d.installed().Seed()
	dir := d.installed().Mount("m", named("data"))
	require.Contains(t, d.Fails("InUse", "--pool", "local", "uninstall", "-o", "json"), dir)
	d.installed().Unmount(dir)

	require.Contains(t, d.Text("uninstall"), "is uninstalled")
	require.Empty(t, run(t, "ls", "-A", d.Path("plugins")))
	require.Contains(t, d.Text("uninstall"), "not installed")
	d.RequireSeed()
}

func TestAnUpgradeKeepsThePool(t *testing.T) {
	d := newDriver(t, "# kept\n"+dirPool)
	d.Driver = d.With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))
	d.Text("install")
	d.Seed()

	bare := d
	bare.Env = []string{"STOWAGE_PLUGIN_DIR=" + d.Path("plugins")}
	require.Contains(t, bare.WithFault("none").Text("install"), "is upgraded")
	require.Equal(t, "data", bare.With("STOWAGE_POOL=local").Names()[0])
	d.With("STOWAGE_ROOT="+d.Path("moved")).Fails("Conflict", "install", "-o", "json")
	d.WriteFile("pool.yaml", "name: local\n"+imagePool)
	d.Fails("Conflict", "install", "-o", "json")
	d.WriteFile("pool.yaml", "name: local\nbackend: dir\nsetings: {}")
	require.Contains(t, d.Fails("Invalid", "install", "-o", "json"), `"settings"`)

	require.Contains(t, run(t, "cat", d.Path("plugins/stowage~local/pool.yaml")), "# kept")
	d.installed().RequireSeed()

	d.WriteFile("plugins/stowage~local/pool.yaml", "name: [")
	require.Contains(t, d.installed().Fails("Invalid", "init"), "pool.yaml", "a broken file is never the default pool")
}

// machine is an empty root directory with the driver in it.
type machine struct{ driver }

func newMachine(t *testing.T) machine {
	m := machine{newLoneDriver(t, "")} // kubelets are seen by every test
	run(t, "cp", harness.Program("stowage"), m.Path("stowage"))
	require.NoError(t, os.Mkdir(m.Path("proc"), 0o755))
	require.NoError(t, unix.Mount("/proc", m.Path("proc"), "", unix.MS_BIND, ""))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(m.Path("proc"), 0)) })
	return m
}

func (m machine) startKubelet(uid uint32, flags ...string) {
	kubelet := exec.Command("/bin/sh", append([]string{"-c", "read -r _", "sh"}, flags...)...)
	kubelet.Args[0] = "/usr/bin/kubelet"
	kubelet.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid}}
	stdin, err := kubelet.StdinPipe()
	require.NoError(m.T, err)
	require.NoError(m.T, kubelet.Start())
	m.T.Cleanup(func() {
		require.NoError(m.T, stdin.Close())
		_ = kubelet.Wait()
	})
}

func (m machine) install() (result struct {
	PluginDir struct{ Path, Reason string }
	Message   string
},
) {
	cmd := exec.Command("/stowage", "install", "-o", "json")
	cmd.Env, cmd.Dir, cmd.SysProcAttr = []string{}, "/", &syscall.SysProcAttr{Chroot: m.Dir}
	output, _ := cmd.CombinedOutput()
	require.NoError(m.T, json.Unmarshal(output, &result), "%s", output)
	return result
}

func TestTheInstallerFindsTheDirectoryInForce(t *testing.T) {
	const standard = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"
	for name, c := range map[string]struct {
		flags        string
		marker       string
		want, reason string
	}{
		"flag":      {flags: "--config=DIR/set.yaml --volume-plugin-dir /by/flag", want: "/by/flag", reason: "--volume-plugin-dir"},
		"file":      {flags: "--config DIR/set.yaml", marker: "/var/lib/k0s", want: "/by/file", reason: "set.yaml"},
		"drop-in":   {flags: "--config=DIR/set.yaml --config-dir=DIR/conf.d", want: "/by/drop-in", reason: "20.conf"},
		"unset":     {flags: "--config=DIR/unset.json", marker: "/var/lib/k0s", want: standard, reason: "sets no directory"},
		"nothing":   {want: standard, reason: "no kubelet"},
		"RKE2":      {marker: "/var/lib/rancher/rke2", want: "/var/lib/kubelet/volumeplugins", reason: "RKE2"},
		"k0s":       {marker: "/var/lib/k0s", want: "/usr/libexec/k0s/kubelet-plugins/volume/exec", reason: "k0s"},
		"GKE":       {marker: "/home/kubernetes/flexvolume", want: "/home/kubernetes/flexvolume", reason: "GKE"},
		"AKS":       {marker: "/etc/kubernetes/azure.json", want: "/etc/kubernetes/volumeplugins", reason: "AKS"},
		"OpenShift": {marker: "/etc/machine-config-daemon", want: "/etc/kubernetes/kubelet-plugins/volume/exec", reason: "OpenShift"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.WriteFile("set.yaml", "kind: KubeletConfiguration\nvolumePluginDir: /by/file/\n")
			m.WriteFile("unset.json", `{"kind": "KubeletConfiguration"}`)
			m.WriteFile("conf.d/10.conf", "volumePluginDir: /overridden")
			m.WriteFile("conf.d/20.conf", "volumePluginDir: /by/drop-in")
			m.WriteFile("conf.d/30.bak", "volumePluginDir: /ignored")
			require.NoError(t, os.MkdirAll(m.Path(c.marker), 0o755))
			m.startKubelet(65534, "--volume-plugin-dir=/not/roots")
			if c.flags != "" {
				m.startKubelet(0, strings.Fields(strings.ReplaceAll(c.flags, "DIR", m.Dir))...)
			}
			found := m.install().PluginDir
			require.Equal(t, c.want, found.Path)
			require.Contains(t, found.Reason, c.reason)
			require.FileExists(t, filepath.Join(m.Dir, c.want, "stowage~local/local"))
		})
	}
}

func TestTheInstallerExplainsAReadOnlyUsr(t *testing.T) {
	m := newMachine(t)
	run(t, "mount", "-o", "remount,ro", m.mountTmpfs(m.Path("usr"), ""))
	require.Regexp(t, "read-only .* volumePluginDir", m.install().Message)
}

func TestAnInstallThatIsStuckHoldsUpNoOtherPool(t *testing.T) {
	d := newDriver(t, imagePool)
	install := []string{"install", "--plugin-dir", d.Path("plugins")}
	d.Text(install...)
	// Whoever reads this waits for a writer, as for a disk that hangs.
	require.NoError(t, os.Remove(d.Path("plugins/stowage~local/pool.yaml")))
	run(t, "mkfifo", d.Path("plugins/stowage~local/pool.yaml"))
	stuck := d.Command(install...)
	require.NoError(t, stuck.Start())
	awaitFile(t, d.Path("plugins/.stowage~local.lock"))

	d.With("STOWAGE_POOL=" + d.WriteFile("other.yaml", "name: other\nbackend: dir\ntimeout: 30s\nroot: "+d.Root)).Text(install...)
	require.NoError(t, stuck.Process.Kill())
	_ = stuck.Wait()
}

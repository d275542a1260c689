package install

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// defaultPluginDir is the kubelet's own default.
const defaultPluginDir = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"

// distributions gives the plugin directory when no kubelet is running. A distribution is recognised by that directory,
// or by a marker path that it has before its kubelet first starts.
var distributions = []struct{ name, pluginDir, marker string }{
	{"RKE2", "/var/lib/kubelet/volumeplugins", "/var/lib/rancher/rke2"},
	{"k0s", "/usr/libexec/k0s/kubelet-plugins/volume/exec", "/var/lib/k0s"},
	{"GKE", "/home/kubernetes/flexvolume", "/home/kubernetes/kubelet-config.yaml"},
	{"AKS", "/etc/kubernetes/volumeplugins", "/etc/kubernetes/azure.json"},
	{"OpenShift", "/etc/kubernetes/kubelet-plugins/volume/exec", "/etc/machine-config-daemon"},
}

// PluginDir is where a kubelet looks for drivers, and how that is known.
type PluginDir struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`

	// isGuess is set where nothing shows that the machine has a kubelet.
	isGuess bool

	// isFromKubelet is set if the directory was learnt from a running kubelet.
	isFromKubelet bool
}

// FindPluginDir reads the running kubelet's flags and configuration files. If no kubelet is running, it uses the
// distribution's directory. root is "/", or the path at which the node's root is mounted.
func FindPluginDir(root string) (PluginDir, error) {
	found := map[string]PluginDir{}
	for _, k := range runningKubelets(root) {
		dir, err := k.pluginDir()
		if err != nil {
			return dir, backends.ErrUnavailable.Errorf("cannot tell where the kubelet (process %s) looks for drivers: %w; run as root, or pass --plugin-dir", k.pid(), err)
		}
		dir.isFromKubelet = true
		found[dir.Path] = dir
	}
	switch paths := slices.Sorted(maps.Keys(found)); len(paths) {
	case 0:
	case 1:
		return found[paths[0]], nil
	default:
		return PluginDir{}, backends.ErrConflict.Errorf("the kubelets here use different directories, %s; choose one with --plugin-dir", strings.Join(paths, " and "))
	}
	for _, d := range distributions {
		for _, sign := range []string{d.pluginDir, d.marker} {
			if _, err := os.Stat(filepath.Join(root, sign)); err == nil {
				return PluginDir{Path: d.pluginDir, Reason: fmt.Sprintf("no kubelet process was found, and %s shows that this is %s", sign, d.name)}, nil
			}
		}
	}
	return PluginDir{Path: defaultPluginDir, Reason: "no kubelet process was found, and this is the default of Kubernetes", isGuess: true}, nil
}

// For returns the directory in which a pool's driver belongs. CSI needs no plugin directory, so if d cannot be
// written, a pool with CSI goes to [pool.CSIOnlyDir]. Once installed there it stays there, because that directory has
// its half of the pool's identity.
func (d PluginDir) For(p pool.Pool) PluginDir {
	_, err := os.Lstat(pool.DriverDir(d.Path, p.Name))
	if err != nil && (pool.InstalledIn(d.Path, p.Name) != d.Path || p.CSI && isUnwritable(d.Path)) {
		return PluginDir{Path: pool.CSIOnlyDir, Reason: d.Path + " could not be written, so the pool is served only through CSI"}
	}
	return d
}

// isUnwritable reports whether not even root could make a directory, or write in it.
func isUnwritable(dir string) bool {
	err := unix.Access(dir+"/", unix.W_OK)
	if errors.Is(err, unix.ENOENT) && dir != filepath.Dir(dir) {
		return isUnwritable(filepath.Dir(dir))
	}
	return errors.Is(err, unix.EROFS) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EPERM)
}

// FindKubeletDir returns the root directory of the running kubelet, or else the default one. root is as for [FindPluginDir].
func FindKubeletDir(root string) string {
	for _, k := range runningKubelets(root) {
		if dir := k.flag("--root-dir"); dir != "" {
			return k.absolute(dir)
		}
	}
	return "/var/lib/kubelet"
}

// kubelet is a running kubelet process.
type kubelet struct {
	proc string
	args []string
}

func (k kubelet) pid() string { return filepath.Base(k.proc) }

// runningKubelets returns this node's kubelets. It ignores those in a PID namespace of their own, which belong to
// other nodes. It also ignores those of users other than root, who must not be able to choose where root installs.
func runningKubelets(root string) (kubelets []kubelet) {
	processes, _ := filepath.Glob(filepath.Join(root, "proc/[0-9]*"))
	for _, proc := range processes {
		args := host.Arguments(proc)
		if filepath.Base(args[0]) == "kubelet" && runsAsRootOnThisNode(proc) {
			kubelets = append(kubelets, kubelet{proc, args[1:]})
		}
	}
	return kubelets
}

func runsAsRootOnThisNode(proc string) bool {
	status, _ := os.ReadFile(filepath.Join(proc, "status"))
	_, rest, _ := strings.Cut(string(status), "\nNSpid:")
	pids, _, _ := strings.Cut(rest, "\n")
	return len(strings.Fields(pids)) <= 1 && strings.Contains(string(status), "\nUid:\t0\t")
}

// flag returns the last value that the kubelet was given for a flag. The kubelet accepts "_" for "-" in a flag's name.
func (k kubelet) flag(name string) (value string) {
	for i, arg := range k.args {
		given, inline, joined := strings.Cut(arg, "=")
		switch {
		case strings.ReplaceAll(given, "_", "-") != name:
		case joined:
			value = inline
		case i+1 < len(k.args):
			value = k.args[i+1]
		}
	}
	return value
}

// absolute resolves a path against the kubelet's working directory.
func (k kubelet) absolute(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	cwd, _ := os.Readlink(filepath.Join(k.proc, "cwd"))
	return filepath.Join(cmp.Or(cwd, "/"), path)
}

// pluginDir follows the kubelet's precedence: its flag, then its drop-in files
// from last to first, then its main file.
func (k kubelet) pluginDir() (PluginDir, error) {
	if path := k.flag("--volume-plugin-dir"); path != "" {
		return PluginDir{Path: k.absolute(path), Reason: "the kubelet runs with --volume-plugin-dir"}, nil
	}
	files, err := k.configFiles()
	if err != nil {
		return PluginDir{}, err
	}
	for _, file := range slices.Backward(files) {
		text, err := os.ReadFile(filepath.Join(k.proc, "root", file))
		if err != nil {
			return PluginDir{}, err
		}
		var config struct {
			VolumePluginDir string `yaml:"volumePluginDir"`
		}
		if err := yaml.Unmarshal(text, &config); err != nil {
			return PluginDir{}, fmt.Errorf("%s: %w", file, err)
		}
		if config.VolumePluginDir != "" {
			return PluginDir{Path: k.absolute(config.VolumePluginDir), Reason: "the kubelet's " + file + " sets volumePluginDir"}, nil
		}
	}
	return PluginDir{Path: defaultPluginDir, Reason: "the kubelet sets no directory, so its default is in force"}, nil
}

func (k kubelet) configFiles() (files []string, err error) {
	if file := k.flag("--config"); file != "" {
		files = append(files, k.absolute(file))
	}
	dropIns := k.flag("--config-dir")
	if dropIns == "" {
		return files, nil
	}
	dropIns = k.absolute(dropIns)
	err = fs.WalkDir(os.DirFS(filepath.Join(k.proc, "root", dropIns)), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Ext(path) == ".conf" {
			files = append(files, filepath.Join(dropIns, path))
		}
		return err
	})
	return files, err
}

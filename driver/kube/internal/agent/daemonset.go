package agent

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/klog/v2"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/status"
	"stowage/driver/pool"
	"stowage/install"
)

// DaemonSet configures an agent that installs its own drivers.
type DaemonSet struct {
	// The pools are defined by PoolFiles, and by each NAME.yaml in PoolDir.
	PoolFiles []string
	PoolDir   string

	// Programs is the directory of the driver's binaries. Credentials has a subdirectory for each pool.
	Programs, Credentials string

	// Root is where the node's root filesystem is mounted in the container.
	Root string

	// PluginDir is the kubelet's FlexVolume plugin directory on the node. If it is empty, it is detected.
	PluginDir string

	// KubeletDir is the kubelet's root directory on the node, in which CSI drivers register. If it is empty, it is
	// detected.
	KubeletDir string

	Status status.Dir
}

// addDaemonSetPools adds a pool for each pool file. A file that cannot be loaded still gets a pool, which reports that
// error, so that the other pools keep working.
func (a *agent) addDaemonSetPools() error {
	if a.DaemonSet.PluginDir == "" {
		// Detect it once, at start-up, when the kubelet is certain to be running. If the kubelet were stopped later,
		// detection could only guess.
		found, _ := install.FindPluginDir(a.DaemonSet.Root) // each installation attempt reports a failure
		a.DaemonSet.PluginDir = found.Path
	}
	if a.DaemonSet.KubeletDir == "" {
		a.DaemonSet.KubeletDir = install.FindKubeletDir(a.DaemonSet.Root)
	}
	files := slices.Clone(a.DaemonSet.PoolFiles)
	if dir := a.DaemonSet.PoolDir; dir != "" {
		names, err := pool.NamesIn(dir)
		if err != nil {
			return err
		}
		for _, name := range names {
			files = append(files, filepath.Join(dir, name+".yaml"))
		}
	}
	for _, file := range files {
		spec, err := pool.Load(file)
		name := strings.TrimSuffix(filepath.Base(file), ".yaml")
		switch {
		case err != nil:
		case spec.Name != name && filepath.Dir(file) == filepath.Clean(a.DaemonSet.PoolDir):
			spec, err = pool.Pool{}, fmt.Errorf("%s names the pool %q; name the file after its pool", file, spec.Name)
		default:
			name = spec.Name
		}
		if a.poolNamed(pool.Provisioner(name)) != nil {
			return fmt.Errorf("%s names the pool %q, as an earlier file does; give each pool its own name", file, name)
		}
		p := a.addPool(Driver{Provisioner: pool.Provisioner(name), FlexName: pool.Vendor + "/" + name, Root: a.DaemonSet.Root})
		p.pool, p.nodes = &flex.Pool{Name: name, Reach: spec.Kind.Reach}, spec.Nodes
		p.csi, p.attaches = spec.CSI, spec.CSI && spec.ControllerAttaches
		p.installer = &installer{DaemonSet: a.DaemonSet, node: a.Node, name: name, file: file, kind: spec.Kind, loadErr: err}
	}
	return nil
}

// watchPoolDir restarts the agent when a pool in the ConfigMap is added, repaired or changed in a way that hasChanged
// detects. Such an edit does not change the DaemonSet, so Kubernetes would not restart the pod.
func (a *agent) watchPoolDir(ctx context.Context, restart func()) {
	const period = 10 * time.Second
	for a.DaemonSet.PoolDir != "" && ctx.Err() == nil {
		names, _ := pool.NamesIn(a.DaemonSet.PoolDir) // the next round looks again
		if slices.ContainsFunc(names, a.hasChanged) {
			klog.Info("A pool has been added or changed, so the agent restarts")
			restart()
		}
		sleep(ctx, period, nil)
	}
}

// hasChanged reports whether a pool is new, or differs in a setting that the agent reads only at start-up. The
// installer reads the other settings on every run.
func (a *agent) hasChanged(name string) bool {
	p := a.poolNamed(pool.Provisioner(name))
	if p == nil {
		return true
	}
	spec, err := pool.Load(p.installer.file)
	return err == nil && spec.Name == name && (spec.Kind.Name != p.installer.kind.Name || !maps.Equal(spec.Nodes, p.nodes) ||
		spec.CSI != p.csi || p.csi && spec.ControllerAttaches != p.attaches)
}

// pollNode keeps the copy of this Node up to date, and reports whether the API server is reachable. It polls because a
// watch would need permission to list every node.
func (a *agent) pollNode(ctx context.Context) {
	const forLabels, otherwise = 10 * time.Second, time.Minute
	hasNodeSelector := slices.ContainsFunc(a.pools, func(p *provisioner) bool { return len(p.nodes) > 0 })
	for ctx.Err() == nil {
		err := a.fetchNode(ctx)
		if ctx.Err() != nil {
			return
		}
		a.metrics.apiReachable.WithLabelValues().Set(asNumber(err == nil))
		if err != nil {
			err = fmt.Errorf("the agent cannot use the API server (%w). It still installs drivers and runs gc, so inline volumes and static PVs work; "+
				"it cannot provision or delete claims' volumes, publish free space, serve CSI, or install a pool that has nodes", err)
		}
		a.setProblem("api", err, "give the node's pods the API server, as KubeEdge's metaServer does, and check the agent's rights")
		if hasNodeSelector || err != nil {
			sleep(ctx, forLabels, nil)
		} else {
			sleep(ctx, otherwise, nil)
		}
	}
}

func (a *agent) fetchNode(ctx context.Context) error {
	const timeout = 10 * time.Second
	if a.Client == nil {
		return a.NoClient
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	node, err := a.Client.CoreV1().Nodes().Get(ctx, a.Node, metav1.GetOptions{ResourceVersion: "0"})
	if err != nil {
		return err
	}
	if was := a.node.Swap(node); was == nil || !maps.Equal(was.Labels, node.Labels) {
		for _, p := range a.pools {
			p.recheck.send()
			p.reregister.send()
		}
	}
	return nil
}

func labelText(l pool.Labels) string { return labels.Set(l).String() }

// problems holds the agent's own findings, which no pool's driver can detect. They are keyed by check and subject.
type problems struct {
	mutex   sync.Mutex
	byCheck map[string]backends.Finding
}

// setProblem records a finding about this node for `kubectl stowage doctor`. A nil err clears it.
func (a *agent) setProblem(check string, err error, remedy string) {
	a.setProblemOf(a.Node, check, err, remedy)
}

func (a *agent) setProblemOf(subject, check string, err error, remedy string) {
	key := check + " " + subject
	a.problems.mutex.Lock()
	defer a.problems.mutex.Unlock()
	defer a.statusChanged.send()
	if err == nil {
		delete(a.problems.byCheck, key)
		return
	}
	if _, known := a.problems.byCheck[key]; !known {
		a.warnNode("AgentDegraded", err.Error()+"; "+remedy)
	}
	a.problems.byCheck[key] = backends.Finding{Check: check, Subject: subject, Severity: backends.Warning, Problem: err.Error(), Remedy: remedy}
}

func (a *agent) writeStatusLoop(ctx context.Context) {
	for ctx.Err() == nil {
		if err := a.DaemonSet.Status.Write(a.status()); err != nil && a.oncePer(time.Hour, "status") {
			klog.ErrorS(err, "Cannot write the status that `kubectl stowage` reads; apply this version's manifests")
		}
		sleep(ctx, time.Minute, a.statusChanged)
	}
}

func (a *agent) status() status.Agent {
	s := status.Agent{Node: a.Node, Version: commandline.Version, Ready: a.ready.Load(), Root: a.DaemonSet.Root, PluginDir: a.DaemonSet.PluginDir}
	for _, p := range a.pools {
		now := p.currentState()
		row := status.Pool{Name: p.pool.Name, Chosen: now.selected}
		if now.installErr != nil {
			row.InstallError = now.installErr.Error()
		}
		s.Pools = append(s.Pools, row)
	}
	a.problems.mutex.Lock()
	defer a.problems.mutex.Unlock()
	s.Problems = slices.SortedFunc(maps.Values(a.problems.byCheck), func(x, y backends.Finding) int { return cmp.Compare(x.Check+x.Subject, y.Check+y.Subject) })
	return s
}

package report

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/status"
	"stowage/driver/pool"
)

// Gather queries the driver of every pool, or of the pool named by only. A pool that has not answered when ctx ends
// gets an Error.
func Gather(ctx context.Context, dir status.Dir, topic Topic, only string) (Node, error) {
	if !slices.Contains([]Topic{Space, Volumes, Mounts, Doctor, Fix, Uninstall}, topic) {
		return Node{}, fmt.Errorf("the agent does not know %s; use the kubectl-stowage of its version", backends.Quote(string(topic)))
	}
	s, err := dir.Read()
	if err != nil {
		return Node{}, err
	}
	if s.PluginDir == "" {
		return Node{}, errors.New("the agent cannot tell the kubelet's plugin directory; install with --plugin-dir")
	}
	node := Node{Version: s.Version}
	for _, problem := range s.Problems {
		node.Findings = append(node.Findings, Finding{Finding: problem})
	}
	node.Pools = slices.DeleteFunc(poolsOf(s), func(p Pool) bool {
		// Uninstall also covers a pool that is not on this node. Otherwise the agent would install it if the node
		// gained its labels.
		return only != "" && p.Name != only || !p.Installed && !p.Chosen && topic != Uninstall
	})
	var pools sync.WaitGroup
	for i := range node.Pools {
		pools.Go(func() {
			d := driver{Agent: s, dir: dir, Pool: &node.Pools[i]}
			if err := d.query(ctx, topic); ctx.Err() != nil && err != nil {
				d.Error = "the driver did not answer in time, as when its disk or server hangs; --timeout gives it longer"
			} else if err != nil {
				d.Error = err.Error()
			}
		})
	}
	pools.Wait()
	return node, nil
}

// poolsOf returns the agent's pools, and any others that are installed in the plugin directories.
func poolsOf(s status.Agent) (pools []Pool) {
	for _, p := range s.Pools {
		pools = append(pools, Pool{Name: p.Name, Served: true, Chosen: p.Chosen, InstallError: p.InstallError})
	}
	var entries []string
	for _, path := range []string{s.PluginDir, pool.CSIOnlyDir} {
		if dir, err := agent.OpenOnNode(s.Root, path); err == nil { // it does not exist before the first installation
			names, _ := dir.Readdirnames(0)
			entries = append(entries, names...)
			dir.Close()
		}
	}
	for _, entry := range entries {
		if name, isDriver := strings.CutPrefix(entry, pool.Vendor+"~"); isDriver && !slices.ContainsFunc(pools, func(p Pool) bool { return p.Name == name }) {
			pools = append(pools, Pool{Name: name})
		}
	}
	for i := range pools {
		executable := agent.Installed(s.Root, s.PluginDir, pools[i].Name)
		pools[i].Installed, pools[i].CSIOnly = executable != "", agent.IsCSIOnly(executable)
	}
	slices.SortFunc(pools, func(a, b Pool) int { return cmp.Compare(a.Name, b.Name) })
	return pools
}

// driver queries one pool's driver, and fills in that pool's part of the report.
type driver struct {
	status.Agent
	*Pool
	dir status.Dir
}

func runDriver[Answer any](ctx context.Context, d driver, args ...string) (Answer, error) {
	executable := agent.Installed(d.Root, d.PluginDir, d.Name)
	return agent.RunJSON[Answer](agent.Command(ctx, d.Root, executable, args...))
}

func (d driver) query(ctx context.Context, topic Topic) error {
	if topic == Uninstall {
		return d.dir.Remove(ctx, d.Name, func() error { return d.uninstall(ctx) })
	}
	if !d.Installed {
		return nil
	}
	reply, err := runDriver[flex.Reply](ctx, d, "init")
	if err != nil || reply.Pool == nil {
		return cmp.Or(err, errors.New("the installed program is not Stowage's driver"))
	}
	d.Reach = reply.Pool.Reach
	switch topic {
	case Space:
		if d.Disk, err = runDriver[Disk](ctx, d, "df", "-o=json"); err != nil {
			return err
		}
		return cmp.Or(d.list(ctx, "--quick"), d.runDoctor(ctx))
	case Volumes:
		return d.list(ctx)
	case Mounts:
		return d.list(ctx, "--quick")
	case Fix:
		return d.runDoctor(ctx, "--fix")
	default:
		return d.runDoctor(ctx)
	}
}

func (d driver) list(ctx context.Context, flags ...string) error {
	var volumesErr, snapshotsErr error
	d.Volumes, volumesErr = runDriver[[]Volume](ctx, d, append([]string{"ls", "-o=json"}, flags...)...)
	d.Snapshots, snapshotsErr = runDriver[[]Snapshot](ctx, d, "snapshot", "ls", "-o=json")
	return cmp.Or(volumesErr, snapshotsErr)
}

// runDoctor runs the driver's doctor. doctor exits with an error when it finds a fault, so that counts as a failure
// only if there are no findings.
func (d driver) runDoctor(ctx context.Context, flags ...string) error {
	diagnosis, err := runDriver[struct{ Findings []Finding }](ctx, d, append([]string{"doctor", "-o=json", "--plugin-dir=" + d.PluginDir}, flags...)...)
	if d.Findings = diagnosis.Findings; len(d.Findings) > 0 && ctx.Err() == nil {
		return nil
	}
	return err
}

// uninstall removes the pool's driver. It checks for it again, because the agent may have installed it just before the
// lock was taken.
func (d driver) uninstall(ctx context.Context) error {
	if d.Installed = agent.Installed(d.Root, d.PluginDir, d.Name) != ""; !d.Installed {
		return nil
	}
	_, err := runDriver[json.RawMessage](ctx, d, "uninstall", "-o=json", "--plugin-dir="+d.PluginDir)
	return err
}

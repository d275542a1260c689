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

// Gather answers for every pool, or only for the one that is named. A pool that has not answered when ctx ends says so.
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
		// A pool is uninstalled even where it is absent, or the agent would install it once the node had its labels.
		return only != "" && p.Name != only || !p.Installed && !p.Chosen && topic != Uninstall
	})
	var pools sync.WaitGroup
	for i := range node.Pools {
		pools.Go(func() {
			d := driver{Agent: s, dir: dir, Pool: &node.Pools[i]}
			if err := d.answer(ctx, topic); ctx.Err() != nil && err != nil {
				d.Error = "the driver did not answer in time, as when its disk or server hangs; --timeout gives it longer"
			} else if err != nil {
				d.Error = err.Error()
			}
		})
	}
	pools.Wait()
	return node, nil
}

// poolsOf returns the agent's pools, and the others that the plugin directory has.
func poolsOf(s status.Agent) (pools []Pool) {
	for _, p := range s.Pools {
		pools = append(pools, Pool{Name: p.Name, Served: true, Chosen: p.Chosen, InstallError: p.InstallError})
	}
	var entries []string
	for _, path := range []string{s.PluginDir, pool.CSIOnlyDir} {
		if dir, err := agent.OpenOnNode(s.Root, path); err == nil { // it is made by the first installation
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

// driver fills in one pool's part of the answer.
type driver struct {
	status.Agent
	*Pool
	dir status.Dir
}

func ask[Answer any](ctx context.Context, d driver, args ...string) (Answer, error) {
	executable := agent.Installed(d.Root, d.PluginDir, d.Name)
	return agent.RunJSON[Answer](agent.Command(ctx, d.Root, executable, args...))
}

func (d driver) answer(ctx context.Context, topic Topic) error {
	if topic == Uninstall {
		return d.dir.Remove(ctx, d.Name, func() error { return d.uninstall(ctx) })
	}
	if !d.Installed {
		return nil
	}
	reply, err := ask[flex.Reply](ctx, d, "init")
	if err != nil || reply.Pool == nil {
		return cmp.Or(err, errors.New("the installed program is not Stowage's driver"))
	}
	d.Reach = reply.Pool.Reach
	switch topic {
	case Space:
		if d.Disk, err = ask[Disk](ctx, d, "df", "-o=json"); err != nil {
			return err
		}
		return cmp.Or(d.list(ctx, "--quick"), d.examine(ctx))
	case Volumes:
		return d.list(ctx)
	case Mounts:
		return d.list(ctx, "--quick")
	case Fix:
		return d.examine(ctx, "--fix")
	default:
		return d.examine(ctx)
	}
}

func (d driver) list(ctx context.Context, flags ...string) error {
	var volumesErr, snapshotsErr error
	d.Volumes, volumesErr = ask[[]Volume](ctx, d, append([]string{"ls", "-o=json"}, flags...)...)
	d.Snapshots, snapshotsErr = ask[[]Snapshot](ctx, d, "snapshot", "ls", "-o=json")
	return cmp.Or(volumesErr, snapshotsErr)
}

// examine does not take doctor's exit status for a failure if it has findings to show for it.
func (d driver) examine(ctx context.Context, flags ...string) error {
	diagnosis, err := ask[struct{ Findings []Finding }](ctx, d, append([]string{"doctor", "-o=json", "--plugin-dir=" + d.PluginDir}, flags...)...)
	if d.Findings = diagnosis.Findings; len(d.Findings) > 0 && ctx.Err() == nil {
		return nil
	}
	return err
}

// uninstall looks for the driver again, since the agent may have installed it just before the lock was won.
func (d driver) uninstall(ctx context.Context) error {
	if d.Installed = agent.Installed(d.Root, d.PluginDir, d.Name) != ""; !d.Installed {
		return nil
	}
	_, err := ask[json.RawMessage](ctx, d, "uninstall", "-o=json", "--plugin-dir="+d.PluginDir)
	return err
}

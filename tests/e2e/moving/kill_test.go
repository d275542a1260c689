//go:build e2e

package moving

import (
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// steps are the checkpoints of a move, in order.
var steps = []string{
	"begun", "first-pass", "held", "scaled", "stopped", "copied", "volume-created", "committed",
	"claim-deleted", "claim-bound", "restarted", "switched", "source-removed",
}

// Each step has a claim of its own, whose move is paused there. So one kill meets every step at once.
func TestAMoveSurvivesAKillAtEveryStep(t *testing.T) {
	r := newRig(t, "kills")
	claims, victims := steps, []string{"kubectl", "source-agent", "target-agent", "source-driver", "target-driver"}
	if seed := harness.RandomSeed(); !harness.Soaking() {
		// One from while the drivers run, and one from the switch.
		claims, victims = []string{steps[1+seed%4], steps[5+seed%8]}, []string{victims[0], victims[1+seed%4]}
	}
	from, to := r.Nodes[0], r.Nodes[1]
	r.Kubectl("cordon", to.Name)
	for _, claim := range claims {
		r.Apply(cluster.Claim(claim, "stowage-fast", "16Mi", ""), r.deployment(claim))
	}
	for _, claim := range claims {
		r.awaitWrites(claim, from)
	}
	r.Kubectl("uncordon", to.Name)
	for _, victim := range victims {
		if !t.Run(victim, func(t *testing.T) {
			r := rig{cluster.Namespace{Cluster: r.Cluster, T: t, Name: r.Name}}
			r.killDuringMoves(victim, claims, from, to)
			from, to = to, from
		}) {
			return
		}
	}
	r.StartDeleting("deployments,pvc", "--all")
}

func (r rig) killDuringMoves(victim string, claims []string, from, to *cluster.Node) {
	args := func(claim string) []string { return []string{"move", claim, "--to-node", to.Name, "--stop"} }
	var runs []*running
	for _, claim := range claims {
		runs = append(runs, r.start("stop:move-"+claim, args(claim)...))
	}
	for _, p := range runs {
		harness.AwaitStopped(r.T, p.Process.Pid)
	}
	node, signal := map[bool]*cluster.Node{true: from, false: to}[strings.HasPrefix(victim, "source")], unix.SIGCONT
	switch {
	case victim == "kubectl":
		signal = unix.SIGKILL
	case strings.HasSuffix(victim, "agent"):
		container := r.System().Get("pod/"+r.AgentOn(node), "{.status.containerStatuses[0].containerID}")
		node.Shell(r.T, "ctr --namespace k8s.io tasks kill --all --signal KILL "+strings.TrimPrefix(container, "containerd://"))
	default:
		// These are the drivers that copy, without their tunnels. The node has a process namespace of its own.
		drivers := node.Shell(r.T, `grep -Lzx tunnel $(grep -lzxE 'send|receive' /proc/[0-9]*/cmdline) /dev/null | cut -d/ -f3 | grep '[0-9]'`)
		require.NotEmpty(r.T, drivers)
		node.Shell(r.T, "kill -KILL "+strings.Join(strings.Fields(drivers), " ")+" || true") // one may have ended with another
	}
	for _, p := range runs {
		p.signal(signal)
	}
	var unfinished []string
	for i, p := range runs {
		if p.Wait() != nil {
			unfinished = append(unfinished, claims[i])
		}
	}
	r.T.Logf("the kill stopped the moves at %v", unfinished)
	require.NotEmpty(r.T, unfinished)
	for _, claim := range claims {
		r.requireWhole(claim, claim)
		if victim != "kubectl" {
			require.Equal(r.T, "1", r.Get("deployment/"+claim, "{.spec.replicas}"), "a run that fails starts the workload again")
		}
	}

	r.AwaitAgents()
	if victim == "kubectl" {
		diagnosis, _ := r.Stowage("doctor")
		for _, claim := range claims {
			require.Contains(r.T, diagnosis, "moves: kills/"+claim+": ")
		}
		require.NotContains(r.T, diagnosis, "delete the claim")
	}
	var again sync.WaitGroup
	for _, claim := range claims {
		again.Go(func() {
			_, err := r.try(args(claim)...)
			assert.NoError(r.T, err)
		})
	}
	again.Wait()
	require.False(r.T, r.T.Failed())
	for _, claim := range claims {
		r.awaitWrites(claim, to)
		r.requireWhole(claim, claim)
		r.requireOnly(claim, to)
	}
	require.NotContains(r.T, r.Kubectl("get", "deployments", "--show-labels"), "stopped-for")
}

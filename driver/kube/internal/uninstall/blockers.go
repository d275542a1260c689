package uninstall

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// check records as blockers whatever still depends on the drivers, and notes the data that will be kept.
func (u *uninstall) check(ctx context.Context) ([]cluster.NodeResult, error) {
	l, reports, err := u.Inventory(ctx, report.Mounts)
	if err != nil {
		return nil, err
	}
	if u.DaemonSet == nil && !u.areDriversRemoved(ctx) {
		u.blockUnlessForced("no agent runs, so no node's drivers can be removed; install Stowage again, and then uninstall", "the drivers on the nodes, since no agent runs")
	}
	for _, a := range reports {
		u.checkNode(a)
	}
	for _, v := range l.Volumes {
		switch {
		case v.Mounted:
			u.Blockers = append(u.Blockers, fmt.Sprintf("volume %s of pool %s is mounted on %s", v.Name, v.Pool, v.Node))
		case u.Node != "" && v.Node != "" && (v.Kind == cluster.Claimed || v.Kind == cluster.Unbound):
			u.Blockers = append(u.Blockers, fmt.Sprintf("PV %s, of claim %s, needs the driver on %s", v.Name, v.Claim, v.Node))
		case v.Kind == cluster.Unknown && u.DaemonSet != nil && u.Agents[v.Node] == nil:
			u.blockUnlessForced(fmt.Sprintf("PV %s is on node %s, which has no agent to remove its driver", v.Name, v.Node), fmt.Sprintf("the data of %s, and its driver, on %s", v.Name, v.Node))
		case v.Kind != cluster.Missing:
			u.Kept = append(u.Kept, strings.TrimSuffix(fmt.Sprintf("the data of %s (%s) in pool %s, on %s", v.Name, strings.TrimSpace(string(v.Kind)+" "+v.Claim), v.Pool, v.Node), ", on "))
		}
	}
	return reports, cmp.Or(u.checkPods(ctx), u.checkVolumeSnapshots(ctx))
}

func (u *uninstall) checkNode(a cluster.NodeResult) {
	if a.Err != nil {
		u.blockUnlessForced(cluster.Failure{Node: a.Name, Error: a.Err.Error()}.String(), "the drivers on node "+a.Name)
	}
	for _, p := range a.Pools {
		// A driver whose storage server is down can be removed, but not one whose local disk is missing.
		if p.Error != "" && p.Reach == backends.OwnNode && !u.force {
			u.blockUnlessForced(cluster.Failure{Node: a.Name, Pool: p.Name, Error: p.Error}.String(), "")
		}
		if u.Node != "" && p.Served && p.Chosen {
			u.Blockers = append(u.Blockers, fmt.Sprintf("the agent would install pool %s on node %s again; first take the pool's labels off the node", p.Name, a.Name))
		}
	}
}

// areDriversRemoved reports whether an earlier run removed the drivers and the agents, and no pool has been installed
// since.
func (u *uninstall) areDriversRemoved(ctx context.Context) bool {
	namespace, err := u.Client.CoreV1().Namespaces().Get(ctx, u.AgentNamespace, metav1.GetOptions{})
	if err != nil || namespace.Annotations[driversRemoved] == "" || len(u.Pools) > 0 {
		return false
	}
	u.Kept = append(u.Kept, "any driver that was installed after the last uninstall, at "+namespace.Annotations[driversRemoved])
	return true
}

func (u *uninstall) blockUnlessForced(blocker, kept string) {
	if u.force {
		u.Kept = append(u.Kept, kept)
	} else {
		u.Blockers = append(u.Blockers, blocker+"; --force goes on without that")
	}
}

// checkPods records as blockers the pods that could not stop, or start, without a driver.
func (u *uninstall) checkPods(ctx context.Context) error {
	volumes, err := u.ListPVs(ctx)
	if err != nil {
		return err
	}
	ourClaims := map[string]bool{}
	for i := range volumes {
		ourClaims[cluster.ClaimOf(&volumes[i])] = volumes[i].Status.Phase != corev1.VolumeReleased || ourClaims[cluster.ClaimOf(&volumes[i])]
	}
	pods, err := u.Client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed"})
	if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		hasInline := slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.FlexVolume != nil && strings.HasPrefix(v.FlexVolume.Driver, pool.Vendor+"/") && u.IncludesPool(strings.TrimPrefix(v.FlexVolume.Driver, pool.Vendor+"/"))
		})
		hasClaim := slices.ContainsFunc(agent.ClaimsOf(&pod), func(name string) bool { return ourClaims[pod.Namespace+"/"+name] })
		if (hasInline || hasClaim) && u.IncludesNode(pod.Spec.NodeName) {
			u.Blockers = append(u.Blockers, fmt.Sprintf("pod %s/%s uses a volume; stop it, and whatever would start it again", pod.Namespace, pod.Name))
		}
	}
	return nil
}

// checkVolumeSnapshots records as blockers the VolumeSnapshotContents whose finalizer only an agent can remove.
func (u *uninstall) checkVolumeSnapshots(ctx context.Context) error {
	contents, err := u.SnapshotContents(ctx)
	for _, content := range contents {
		if what := cluster.DescribeContent(content); u.isOurs(content.Spec.Driver) && u.IncludesNode(content.Node()) {
			u.blockUnlessForced(what+", cannot be deleted with no agent; delete both, with the deletionPolicy Retain to keep the snapshot", what)
		}
	}
	return err
}

package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"stowage/backends"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
)

// nodeInventory holds the cluster's nodes and the state of their pools, for planning moves.
type nodeInventory struct {
	nodes   []corev1.Node
	reports []cluster.NodeResult
}

func inventoryNodes(ctx context.Context, c *cluster.Cluster) (*nodeInventory, error) {
	nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	reports, err := c.QueryNodes(ctx, report.Space)
	return &nodeInventory{nodes.Items, reports}, err
}

func (s *nodeInventory) resultOf(node string) cluster.NodeResult {
	if i := slices.IndexFunc(s.reports, func(a cluster.NodeResult) bool { return a.Name == node }); i >= 0 {
		return s.reports[i]
	}
	return cluster.NodeResult{Name: node, Err: errors.New("it has no agent")}
}

// nodesOf returns the nodes that a PV's node affinity allows.
func (s *nodeInventory) nodesOf(pv *corev1.PersistentVolume) (names []string) {
	for i := range s.nodes {
		matches := pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil
		if !matches {
			matches, _ = scheduling.MatchNodeSelectorTerms(&s.nodes[i], pv.Spec.NodeAffinity.Required) // an invalid term matches no node
		}
		if matches {
			names = append(names, s.nodes[i].Name)
		}
	}
	return names
}

// reserve subtracts a planned volume's size from the free space of every pool on its disk. For a pool that overcommits,
// the maximum volume size stays as it is.
func (s *nodeInventory) reserve(l Location, size int64) {
	a := s.resultOf(l.Node)
	device := a.PoolNamed(l.Pool).Disk.Device
	for _, p := range a.Pools {
		if d := p.Disk; d.Free != nil && (p.Name == l.Pool || device != "" && d.Device == device) {
			if d.Largest != nil && *d.Largest == *d.Free {
				*d.Largest -= size
			}
			*d.Free -= size
		}
	}
}

// place chooses one destination node for all of the moves. It takes the node that was named or, of those that fit, the
// source's node or else the one with the most room.
func place(ctx context.Context, c *cluster.Cluster, s *nodeInventory, moves []*move, o MoveOptions) error {
	others, err := otherClaims(ctx, c, s, moves)
	if err != nil {
		return err
	}
	var suitable []*corev1.Node
	var reasons []string
	for i := range s.nodes {
		node := &s.nodes[i]
		if node.Name == o.evacuating || node.Name != cmp.Or(o.ToNode, node.Name) {
			continue
		}
		if err := cmp.Or(s.checkRoom(node, moves), checkPodsFit(node, moves, others)); err != nil {
			reasons = append(reasons, fmt.Sprintf("node %s cannot take it: %v", node.Name, err))
		} else {
			suitable = append(suitable, node)
		}
	}
	const maxReasons = 5
	switch {
	case len(suitable) == 0 && len(reasons) == 0 && o.ToNode != "":
		return fmt.Errorf("there is no node %s", backends.Quote(o.ToNode))
	case len(suitable) == 0:
		return errors.New(cmp.Or(strings.Join(reasons[:min(len(reasons), maxReasons)], "; "), "there is no other node"))
	}
	room := func(node *corev1.Node) int64 {
		if node.Name == moves[0].From.Node {
			return math.MaxInt64
		}
		return *cmp.Or(s.resultOf(node.Name).PoolNamed(moves[0].To.Pool).Disk.Free, new(int64))
	}
	node := slices.MaxFunc(suitable, func(a, b *corev1.Node) int { return cmp.Compare(room(a), room(b)) })
	for _, m := range moves {
		if m.To.Node, m.zone = node.Name, node.Labels[corev1.LabelTopologyZone]; !m.To.Shared {
			m.nodeLabels = map[string]string{corev1.LabelHostname: node.Labels[corev1.LabelHostname]}
		}
		m.result.To = m.To
	}
	return nil
}

func (s *nodeInventory) checkRoom(node *corev1.Node, moves []*move) error {
	a := s.resultOf(node.Name)
	if a.Err != nil {
		return a.Err
	}
	needed := map[string]int64{} // by disk
	for _, m := range moves {
		p := a.PoolNamed(m.To.Pool)
		switch row := cluster.NewPoolRow(a, p); {
		case p.Name == "" || !p.Chosen:
			return fmt.Errorf("it lacks pool %s, or that pool's labels", m.To.Pool)
		case !row.TakesVolumes:
			return fmt.Errorf("its pool %s takes no volumes: %s", p.Name, cmp.Or(row.Problem, "see `kubectl stowage doctor`"))
		case !pvsource.IsCSI(m.class.Provisioner) && !cluster.ServesFlex(p):
			return fmt.Errorf("its kubelet has no FlexVolume driver for pool %s; name a CSI class with `kubectl stowage move --to-class`", p.Name)
		case !agent.ClassAllows(m.class, node):
			return fmt.Errorf("it is outside the allowedTopologies of class %s; name another with `kubectl stowage move --to-class`", m.Class)
		case !m.To.Shared && node.Labels[corev1.LabelHostname] == "":
			return fmt.Errorf("it has no label %s, so no volume can be tied to it", corev1.LabelHostname)
		}
		largest, need := cmp.Or(p.Disk.Largest, p.Disk.Free), m.Size
		if disk := cmp.Or(p.Disk.Device, p.Name); largest != nil && p.Disk.Free != nil && *largest == *p.Disk.Free {
			needed[disk] += m.Size
			need = needed[disk]
		}
		if largest != nil && need > *largest {
			return fmt.Errorf("its pool %s has room for %s, and %s is needed", p.Name, backends.FormatSize(max(*largest, 0)), backends.FormatSize(need))
		}
	}
	return nil
}

// otherClaim is a claim that is not being moved, but shares a pod with one that is.
type otherClaim struct {
	name, user string
	nodes      []string
}

func otherClaims(ctx context.Context, c *cluster.Cluster, s *nodeInventory, moves []*move) (others []otherClaim, err error) {
	var seen []string
	for _, m := range moves {
		seen = append(seen, m.Claim.Name)
	}
	for _, m := range moves {
		for _, user := range m.users {
			for _, volume := range user.Spec.Volumes {
				// Ephemeral volumes do not count, since their claims are re-created with the pod.
				if source := volume.PersistentVolumeClaim; source != nil && !slices.Contains(seen, source.ClaimName) {
					seen = append(seen, source.ClaimName)
					pv, err := volumeOfClaim(ctx, c, m.Claim.Namespace, source.ClaimName)
					if err != nil {
						return nil, err
					} else if pv != nil {
						others = append(others, otherClaim{source.ClaimName, user.what, s.nodesOf(pv)})
					}
				}
			}
		}
	}
	return others, nil
}

// volumeOfClaim returns a claim's PV, or nil if it has none.
func volumeOfClaim(ctx context.Context, c *cluster.Cluster, namespace, name string) (*corev1.PersistentVolume, error) {
	claim, err := c.Client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil || claim.Spec.VolumeName == "" {
		return nil, swap.IgnoreNotFound(err)
	}
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return nil, swap.IgnoreNotFound(err)
	}
	return pv, nil
}

// checkPodsFit refuses a node on which the claims' pods could never start.
func checkPodsFit(node *corev1.Node, moves []*move, others []otherClaim) error {
	if node.Spec.Unschedulable {
		return errors.New("it is cordoned")
	}
	bars := func(t *corev1.Taint) bool { return t.Effect != corev1.TaintEffectPreferNoSchedule }
	for _, m := range moves {
		for _, user := range m.users {
			if user.isReplaced() {
				continue
			}
			// nodeName counts only in a template. In an existing pod it was most likely set by the scheduler.
			matches, _ := nodeaffinity.GetRequiredNodeAffinity(user.Pod).Match(node)
			if !matches || user.UID == "" && cmp.Or(user.Spec.NodeName, node.Name) != node.Name {
				return fmt.Errorf("the nodeSelector, node affinity or nodeName of %s rules it out", user.what)
			}
			if taint, found := scheduling.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, user.Spec.Tolerations, bars, true); found {
				return fmt.Errorf("%s does not tolerate its taint %s", user.what, taint.ToString())
			}
		}
	}
	for _, other := range others {
		if !slices.Contains(other.nodes, node.Name) {
			return fmt.Errorf("%s also has claim %s, which it cannot mount there; name both claims to `kubectl stowage move`", other.user, other.name)
		}
	}
	return nil
}

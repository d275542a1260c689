package agent

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/pool"
)

// Selector is the label selector for the agents' pods and the other objects of an installation.
const Selector = "app.kubernetes.io/name=" + pool.Vendor

// stallCheck is one round of reportStalled. It fetches what the informers do not hold, at most once and only when
// needed. If a request fails, the check that needed it finds no problem.
type stallCheck struct {
	*agent
	ctx        context.Context
	agents     func() (*corev1.PodList, error)
	capacities func() (*storagev1.CSIStorageCapacityList, error)
	departed   map[string]bool
	leaderless map[*provisioner]bool
}

func (a *agent) newStallCheck(ctx context.Context) *stallCheck {
	return &stallCheck{
		agent: a, ctx: ctx, departed: map[string]bool{}, leaderless: map[*provisioner]bool{},
		agents: sync.OnceValues(func() (*corev1.PodList, error) {
			return a.Client.CoreV1().Pods(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: Selector, ResourceVersion: "0"})
		}),
		capacities: sync.OnceValues(func() (*storagev1.CSIStorageCapacityList, error) {
			return a.Client.StorageV1().CSIStorageCapacities(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: pool.Label, ResourceVersion: "0"})
		}),
	}
}

// IsReady reports whether a pod has the Ready condition. Kubernetes clears that when the pod's node stops responding.
func IsReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (s *stallCheck) hasNoAgent(node string) bool {
	if node == s.Node {
		return false
	}
	pods, err := s.agents()
	return err == nil && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Spec.NodeName == node && IsReady(&pod) })
}

func (s *stallCheck) hasLeft(node string) bool {
	if _, known := s.departed[node]; !known && s.hasNoAgent(node) {
		_, err := s.Client.CoreV1().Nodes().Get(s.ctx, node, metav1.GetOptions{})
		s.departed[node] = apierrors.IsNotFound(err)
	}
	return s.departed[node]
}

func (s *stallCheck) hasNoLeader(p *provisioner) bool {
	if _, known := s.leaderless[p]; !known {
		lease, err := s.Client.CoordinationV1().Leases(s.Namespace).Get(s.ctx, p.Provisioner, metav1.GetOptions{})
		s.leaderless[p] = apierrors.IsNotFound(err) || err == nil && (lease.Spec.RenewTime == nil || time.Since(lease.Spec.RenewTime.Time) > 3*stallCheckPeriod)
	}
	return s.leaderless[p]
}

// largestByNode returns the maximum volume size that each node publishes for a pool, for either its CSI classes or its
// FlexVolume classes.
func (s *stallCheck) largestByNode(poolName string, throughCSI bool) (map[string]int64, error) {
	capacities, err := s.capacities()
	if err != nil {
		return nil, err
	}
	room := map[string]int64{}
	for _, c := range capacities.Items {
		if class := cached[storagev1.StorageClass](s.caches.classes, c.StorageClassName); class != nil && pvsource.IsCSI(class.Provisioner) != throughCSI {
			continue
		}
		size := c.MaximumVolumeSize
		if size == nil {
			size = c.Capacity // older agents publish only this
		}
		if c.Labels[pool.Label] == poolName && size != nil && len(c.OwnerReferences) > 0 {
			node := c.OwnerReferences[0].Name
			room[node] = max(room[node], size.Value())
		}
	}
	return room, nil
}

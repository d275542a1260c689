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

	"stowage/driver/pool"
)

// Selector finds the agents' pods, and the other objects of an installation.
const Selector = "app.kubernetes.io/name=" + pool.Vendor

// survey is one round's view of what the caches do not hold. It asks for each thing
// only if it is needed. Where the API server does not say, it finds nothing wrong.
type survey struct {
	*agent
	ctx        context.Context
	agents     func() (*corev1.PodList, error)
	capacities func() (*storagev1.CSIStorageCapacityList, error)
	departed   map[string]bool
	leaderless map[*provisioner]bool
}

func (a *agent) newSurvey(ctx context.Context) *survey {
	return &survey{
		agent: a, ctx: ctx, departed: map[string]bool{}, leaderless: map[*provisioner]bool{},
		agents: sync.OnceValues(func() (*corev1.PodList, error) {
			return a.Client.CoreV1().Pods(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: Selector, ResourceVersion: "0"})
		}),
		capacities: sync.OnceValues(func() (*storagev1.CSIStorageCapacityList, error) {
			return a.Client.StorageV1().CSIStorageCapacities(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: pool.Label, ResourceVersion: "0"})
		}),
	}
}

// IsReady reports whether Kubernetes holds a pod to be ready, which it stops doing when the pod's node goes silent.
func IsReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (s *survey) hasNoAgent(node string) bool {
	if node == s.Node {
		return false
	}
	pods, err := s.agents()
	return err == nil && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Spec.NodeName == node && IsReady(&pod) })
}

func (s *survey) hasLeft(node string) bool {
	if _, known := s.departed[node]; !known && s.hasNoAgent(node) {
		_, err := s.Client.CoreV1().Nodes().Get(s.ctx, node, metav1.GetOptions{})
		s.departed[node] = apierrors.IsNotFound(err)
	}
	return s.departed[node]
}

func (s *survey) hasNoLeader(p *provisioner) bool {
	if _, known := s.leaderless[p]; !known {
		lease, err := s.Client.CoordinationV1().Leases(s.Namespace).Get(s.ctx, p.Provisioner, metav1.GetOptions{})
		s.leaderless[p] = apierrors.IsNotFound(err) || err == nil && (lease.Spec.RenewTime == nil || time.Since(lease.Spec.RenewTime.Time) > 3*explainPeriod)
	}
	return s.leaderless[p]
}

// roomIn returns the largest volume that each node offers in a pool, through CSI or through FlexVolume.
func (s *survey) roomIn(poolName string, throughCSI bool) (map[string]int64, error) {
	capacities, err := s.capacities()
	if err != nil {
		return nil, err
	}
	room := map[string]int64{}
	for _, c := range capacities.Items {
		if class := cached[storagev1.StorageClass](s.caches.classes, c.StorageClassName); class != nil && isCSI(class.Provisioner) != throughCSI {
			continue
		}
		size := c.MaximumVolumeSize
		if size == nil {
			size = c.Capacity // an older agent's
		}
		if c.Labels[pool.Label] == poolName && size != nil && len(c.OwnerReferences) > 0 {
			node := c.OwnerReferences[0].Name
			room[node] = max(room[node], size.Value())
		}
	}
	return room, nil
}

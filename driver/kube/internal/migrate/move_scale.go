package migrate

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// stoppedFor, followed by a claim's UID, is the label that holds a workload's replica count from before the move. It is
// written in the same patch that scales the workload, so a kill cannot separate the two. It is not an annotation,
// because that would be copied to a Deployment's ReplicaSet, and would come back with `kubectl rollout undo`.
const stoppedFor = "stopped-for." + pool.Vendor + "/"

// The kinds that --stop scales.
const (
	deployment  = "Deployment"
	statefulSet = "StatefulSet"
	replicaSet  = "ReplicaSet"
)

// workload is a Deployment, a StatefulSet or a ReplicaSet.
type workload struct {
	metav1.ObjectMeta
	kind     string
	replicas int32

	// set is nil unless the workload is a StatefulSet.
	set *appsv1.StatefulSet
}

func (w workload) String() string { return w.kind + " " + w.Name }

func listWorkloads(ctx context.Context, c *cluster.Cluster, namespace, kind string, which metav1.ListOptions) (all []workload, err error) {
	switch apps := c.Client.AppsV1(); kind {
	case deployment:
		list, err := apps.Deployments(namespace).List(ctx, which)
		for i := 0; err == nil && i < len(list.Items); i++ {
			all = append(all, workload{list.Items[i].ObjectMeta, kind, *list.Items[i].Spec.Replicas, nil})
		}
		return all, err
	case statefulSet:
		list, err := apps.StatefulSets(namespace).List(ctx, which)
		for i := 0; err == nil && i < len(list.Items); i++ {
			all = append(all, workload{list.Items[i].ObjectMeta, kind, *list.Items[i].Spec.Replicas, &list.Items[i]})
		}
		return all, err
	default:
		list, err := apps.ReplicaSets(namespace).List(ctx, which)
		for i := 0; err == nil && i < len(list.Items); i++ {
			all = append(all, workload{list.Items[i].ObjectMeta, kind, *list.Items[i].Spec.Replicas, nil})
		}
		return all, err
	}
}

// workloadOf returns the workload that --stop scales to stop a pod. It returns nil if that has been deleted, since the
// pod will then be deleted too.
func workloadOf(ctx context.Context, c *cluster.Cluster, pod *corev1.Pod) (*workload, error) {
	ref := metav1.GetControllerOf(pod)
	for ref != nil && ref.APIVersion == "apps/v1" && (ref.Kind == deployment || ref.Kind == statefulSet || ref.Kind == replicaSet) {
		named, err := listWorkloads(ctx, c, pod.Namespace, ref.Kind, metav1.ListOptions{FieldSelector: "metadata.name=" + ref.Name})
		if err != nil || len(named) == 0 || named[0].UID != ref.UID {
			return nil, err
		}
		if ref = metav1.GetControllerOf(&named[0]); named[0].kind != replicaSet || ref == nil {
			return &named[0], nil
		}
	}
	owner := "no owner"
	if ref != nil {
		owner = "the owner " + ref.Kind + " " + ref.Name
	}
	return nil, fmt.Errorf("pod %s has %s, and --stop scales only a Deployment, StatefulSet or ReplicaSet; leave out --stop, and stop the pod when the move waits for it", pod.Name, owner)
}

// replicasWithout returns the largest replica count at which the workload does not have the pod. A StatefulSet keeps
// its pods with lower ordinals.
func (w workload) replicasWithout(pod *corev1.Pod) int32 {
	ordinal, err := strconv.ParseInt(strings.TrimPrefix(pod.Name, w.Name+"-"), 10, 32)
	if w.set == nil || err != nil {
		return 0
	}
	if int32(ordinal) < firstOrdinal(w.set) {
		return w.replicas
	}
	return min(w.replicas, int32(ordinal)-firstOrdinal(w.set))
}

// deletesClaims reports whether the workload is a StatefulSet that deletes claims when it is scaled down. --stop must
// never scale one.
func (w workload) deletesClaims() bool {
	return w.set != nil && w.set.Spec.PersistentVolumeClaimRetentionPolicy != nil &&
		w.set.Spec.PersistentVolumeClaimRetentionPolicy.WhenScaled == appsv1.DeletePersistentVolumeClaimRetentionPolicyType
}

// stoppedBy returns the replica count from before any move, and the number of moves that are keeping the workload
// scaled down.
func (w workload) stoppedBy() (before int32, moves int) {
	before = w.replicas
	for key, value := range w.Labels {
		if n, err := strconv.ParseInt(value, 10, 32); err == nil && strings.HasPrefix(key, stoppedFor) {
			before, moves = max(before, int32(n)), moves+1
		}
	}
	return before, moves
}

func (m *move) stopLabel() string { return stoppedFor + string(m.Claim.UID) }

func (m *move) stopIfAsked(ctx context.Context, pod *corev1.Pod) error {
	if !m.Stops {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	return swap.Poll(ctx, "a change to the owner of pod "+pod.Name, func() (bool, error) {
		step, err := m.stop(ctx, pod, nil)
		if step != "" && err == nil {
			m.logf("--stop %s", step)
		}
		return true, err
	})
}

// stop scales down a pod's workload, or deletes the pod. It returns a description of what it did, or "" if there was
// nothing to do.
func (m *move) stop(ctx context.Context, pod *corev1.Pod, dryRun []string) (step string, err error) {
	if pod.DeletionTimestamp != nil {
		return "", nil
	}
	w, err := workloadOf(ctx, m.Cluster, pod)
	if err != nil || w == nil {
		return "", err
	}
	if w.deletesClaims() {
		if pod.UID == "" || pod.Spec.NodeName == "" {
			return "", nil
		}
		// The hold keeps the replacement pod from starting.
		err := m.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &pod.UID}, DryRun: dryRun})
		if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
			return "", nil // it has been replaced already
		}
		return fmt.Sprintf("deletes pod %s, since scaling %s would delete claims", pod.Name, w), err
	}
	before, moves := w.stoppedBy()
	wanted := w.replicasWithout(pod)
	if wanted == w.replicas && (moves == 0 || w.Labels[m.stopLabel()] != "") {
		return "", nil
	}
	return fmt.Sprintf("scales %s from %d to %d, and back", w, before, wanted), m.scale(ctx, *w, wanted, new(strconv.Itoa(int(before))), dryRun)
}

// scale sets a workload's replicas and, in the same write, the move's label; a nil label removes that. It fails if the
// workload has changed since it was read.
func (m *move) scale(ctx context.Context, w workload, replicas int32, label *string, dryRun []string) error {
	labels, err := json.Marshal(map[string]*string{m.stopLabel(): label})
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q, "labels": %s}, "spec": {"replicas": %d}}`, w.ResourceVersion, labels, replicas)
	switch apps, options := m.Client.AppsV1(), (metav1.PatchOptions{DryRun: dryRun}); w.kind {
	case deployment:
		_, err = apps.Deployments(w.Namespace).Patch(ctx, w.Name, types.MergePatchType, patch, options)
	case statefulSet:
		_, err = apps.StatefulSets(w.Namespace).Patch(ctx, w.Name, types.MergePatchType, patch, options)
	default:
		_, err = apps.ReplicaSets(w.Namespace).Patch(ctx, w.Name, types.MergePatchType, patch, options)
	}
	return swap.IgnoreNotFound(err)
}

// restartWorkloads scales up the workloads that this move stopped. One that another claim's move has also stopped stays
// down, and the last of those moves scales it up.
func (m *move) restartWorkloads(ctx context.Context) error {
	if !m.Stops {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	return swap.Poll(ctx, "the workload to be scaled up", func() (done bool, err error) {
		for _, kind := range []string{statefulSet, deployment, replicaSet} {
			stopped, listErr := listWorkloads(ctx, m.Cluster, m.Claim.Namespace, kind, metav1.ListOptions{LabelSelector: m.stopLabel()})
			err = cmp.Or(err, listErr)
			for _, w := range stopped {
				replicas, moves := w.stoppedBy()
				if moves > 1 {
					replicas = w.replicas
				}
				err = cmp.Or(err, m.scale(ctx, w, replicas, nil, nil))
			}
		}
		return true, err
	})
}

package migrate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"stowage/driver/host"
)

// stopWriters holds the source and waits for its pods to stop. When it returns, nothing can write to the source.
func (m *move) stopWriters(ctx context.Context) (err error) {
	// The first pass may have taken hours, so repeat the checks.
	if err := cmp.Or(ctx.Err(), m.readClaim(ctx)); err != nil {
		return err
	}
	if m.users, err = usersOf(ctx, m.Cluster, m.Claim); err != nil {
		return err
	}
	if err := m.check(ctx); err != nil {
		return err
	}
	if err := m.hold(ctx); err != nil {
		return err
	}
	host.Checkpoint("move-held")
	for _, user := range m.users {
		if err := m.stopIfAsked(ctx, user.Pod); err != nil {
			return err
		}
	}
	host.Checkpoint("move-scaled")
	if err := m.awaitPods(ctx); err != nil {
		return err
	}
	// Ignore the kubelet's staging mount, which it does not remove while the copy has the volume mounted.
	err = awaitUnmounted(ctx, m.Cluster, m.From, func(dir string) bool { return !m.From.isJobMount(dir) && !isStaging(dir) }, m.logf)
	host.Checkpoint("move-stopped")
	return err
}

func (m *move) hold(ctx context.Context) error {
	err := m.update(ctx, func(pv *corev1.PersistentVolume, r *moveRecord) error {
		if err := m.checkSource(pv); err != nil {
			return err
		}
		r.putHoldOn(pv)
		return nil
	})
	if err != nil {
		return err
	}
	return awaitClaim(ctx, m.Cluster, m.Claim, corev1.ClaimLost)
}

func (r *moveRecord) putHoldOn(pv *corev1.PersistentVolume) {
	r.OldPolicy = pv.Spec.PersistentVolumeReclaimPolicy
	if r.OldPolicy == corev1.PersistentVolumeReclaimRetain {
		r.NewPolicy = r.OldPolicy
	}
	putHold(pv, r.Hold)
}

func (m *move) liftHold(pv *corev1.PersistentVolume) {
	if m.holds(pv) {
		pv.Spec.ClaimRef.UID = m.Claim.UID
	}
}

// awaitPods waits until no pod that uses the claim is assigned to a node. The hold stops any other from being
// scheduled.
func (m *move) awaitPods(ctx context.Context) error {
	for lastLogged := ""; ; {
		list, err := m.Client.CoreV1().Pods(m.Claim.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		var names []string
		for i := range list.Items {
			if pod := &list.Items[i]; usesClaim(pod, m.Claim.Name) && pod.Spec.NodeName != "" {
				if err := m.stopIfAsked(ctx, pod); err != nil {
					return err
				}
				names = append(names, pod.Name)
			}
		}
		if len(names) == 0 {
			return nil
		}
		if text := podNames(names); text != lastLogged {
			lastLogged = text
			m.logf("waiting for %s to stop; none can start until the move ends", text)
		}
		if err := m.awaitPodChange(ctx, list.ResourceVersion, names); err != nil {
			return err
		}
	}
}

// awaitPodChange watches the named pods, and returns when they should be listed again.
func (m *move) awaitPodChange(ctx context.Context, since string, names []string) error {
	changes, err := m.Client.CoreV1().Pods(m.Claim.Namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: since})
	if err != nil {
		return err
	}
	defer changes.Stop()
	isRunning := func(s corev1.ContainerStatus) bool { return s.State.Running != nil }
	for change := range changes.ResultChan() {
		pod, isPod := change.Object.(*corev1.Pod)
		switch {
		case !isPod:
			return ctx.Err() // the watch has expired
		case !slices.Contains(names, pod.Name):
		case change.Type == watch.Deleted && m.From.Dir != "" && usesClaim(pod, m.Claim.Name) && slices.ContainsFunc(pod.Status.ContainerStatuses, isRunning):
			// No driver tracks the mounts of a plain directory, so there is no way to wait for this pod's containers.
			return fmt.Errorf("pod %s was deleted by force, and may still be writing", pod.Name)
		case change.Type == watch.Deleted, !usesClaim(pod, m.Claim.Name):
			return nil
		}
	}
	return ctx.Err()
}

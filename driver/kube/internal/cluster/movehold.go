package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"stowage/driver/host"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
)

// stopWriters returns once nothing can write to the source.
func (m *move) stopWriters(ctx context.Context) (err error) {
	// The first copy may have taken hours, so what was proved before it is proved again.
	if err := cmp.Or(ctx.Err(), m.readClaim(ctx)); err != nil {
		return err
	}
	if m.users, err = m.usersOf(ctx, m.Claim); err != nil {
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
	err = m.awaitUnmounted(ctx)
	host.Checkpoint("move-stopped")
	return err
}

// hold keeps pods from starting on the source, by giving its claimRef the uid of no claim. Before each mount the kubelet reads
// the PV from the API server and refuses that. Kubernetes then marks the claim Lost, which the scheduler refuses too.
// Unlike deleting the claim, this can be taken back under a running pod.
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
	return m.awaitClaim(ctx, corev1.ClaimLost)
}

// putHoldOn retains the PV in the same write, since Kubernetes will call it released.
func (r *moveRecord) putHoldOn(pv *corev1.PersistentVolume) {
	r.OldPolicy = pv.Spec.PersistentVolumeReclaimPolicy
	if r.OldPolicy == corev1.PersistentVolumeReclaimRetain {
		r.NewPolicy = r.OldPolicy
	}
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.ClaimRef.UID = corev1.PersistentVolumeReclaimRetain, r.Hold
}

func (m *move) liftHold(pv *corev1.PersistentVolume) {
	if m.holds(pv) {
		pv.Spec.ClaimRef.UID = m.Claim.UID
	}
}

// awaitClaim changes the claim until it has the phase, or Kubernetes would look at it again only at its next round.
func (m *move) awaitClaim(ctx context.Context, phase corev1.PersistentVolumeClaimPhase) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Patience)
	defer cancel()
	// Each change can make the controller's own write fail, so it gets longer for each attempt.
	pause, next := 50*time.Millisecond, time.Now()
	return swap.Poll(ctx, fmt.Sprintf("claim %s to be %s", m.Claim.Name, phase), func() (bool, error) {
		claim, err := m.Client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace).Get(ctx, m.Claim.Name, metav1.GetOptions{})
		if err != nil || claim.Spec.VolumeName != m.source.Name {
			return false, cmp.Or(swap.IgnoreNotFound(err), errClaimGone)
		}
		if claim.Status.Phase == phase || time.Now().Before(next) {
			return claim.Status.Phase == phase, nil
		}
		pause, next = 2*pause, time.Now().Add(pause)
		return false, m.annotateClaim(ctx, fmt.Sprintf(`"held by kubectl stowage at %s"`, time.Now().UTC().Format(time.RFC3339Nano)))
	})
}

// annotateClaim takes JSON.
func (m *move) annotateClaim(ctx context.Context, value string) error {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %s}}}`, moveKey, value)
	_, err := m.Client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace).Patch(ctx, m.Claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return swap.IgnoreNotFound(err)
}

// awaitPods waits for every pod that has a node. One that has none cannot get one now.
func (m *move) awaitPods(ctx context.Context) error {
	for said := ""; ; {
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
		if text := podNames(names); text != said {
			said = text
			m.say("waiting for %s to stop; none can start until the move ends", text)
		}
		if err := m.awaitPodChange(ctx, list.ResourceVersion, names); err != nil {
			return err
		}
	}
}

// awaitPodChange returns once the pods are worth listing again.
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
			// No driver knows who has a plain directory mounted.
			return fmt.Errorf("pod %s was deleted by force, and may still be writing", pod.Name)
		case change.Type == watch.Deleted, !usesClaim(pod, m.Claim.Name):
			return nil
		}
	}
	return ctx.Err()
}

// awaitUnmounted asks the drivers, since a pod that was deleted by force runs on for a while after its object has gone.
func (m *move) awaitUnmounted(ctx context.Context) error {
	const pause = 100 * time.Millisecond
	if m.From.Dir != "" {
		return nil
	}
	holders := *m.Cluster
	if holders.Pool = m.From.Pool; !m.From.Shared {
		holders.Node = m.From.Node
	}
	for said := ""; ; time.Sleep(pause) {
		answers, err := holders.askAll(ctx, report.Mounts)
		if failures := failuresIn(answers); err != nil || len(failures) > 0 {
			return cmp.Or(err, fmt.Errorf("cannot tell whether its volume is still mounted: %w", Listing{Failures: failures}.Err()))
		}
		mount := mountOf(m.From, answers)
		if mount == "" {
			return nil
		}
		if mount != said {
			said = mount
			m.say("waiting for %s to be unmounted", mount)
		}
	}
}

// mountOf returns one of a volume's mounts, other than the read-only ones of the driver's own copies.
func mountOf(l Location, answers []answer) string {
	for _, a := range answers {
		for _, p := range a.Pools {
			for _, v := range p.Volumes {
				for _, mount := range v.Mounts {
					if v.Name == l.Volume && !strings.Contains(mount.Dir, "/"+l.Pool+"/jobs/") {
						return mount.Dir + " on " + a.name
					}
				}
			}
		}
	}
	return ""
}

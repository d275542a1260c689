package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"stowage/driver/host"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/optionkey"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// ConvertOptions are the options of convert.
type ConvertOptions struct {
	To     cluster.FrontEnd
	DryRun bool

	// Log receives messages about what the command is waiting for.
	Log io.Writer
}

// ConversionOutcome says what convert did with the claim.
type ConversionOutcome string

// The outcomes.
const (
	ConversionPlanned ConversionOutcome = "planned"
	Converted         ConversionOutcome = "converted"
	Unchanged         ConversionOutcome = "unchanged"
)

// Conversion is the report of convert.
type Conversion struct {
	Namespace string            `json:"namespace"`
	Claim     string            `json:"claim"`
	Volume    string            `json:"volume"`
	To        cluster.FrontEnd  `json:"to"`
	Outcome   ConversionOutcome `json:"outcome"`
	Notes     []string          `json:"notes,omitempty"`
}

// Print writes a line, and the notes.
func (r Conversion) Print(w io.Writer) {
	format := map[ConversionOutcome]string{
		ConversionPlanned: "would convert claim %s/%s, with PV %s, to %s\n",
		Converted:         "converted claim %s/%s, with PV %s, to %s\n",
		Unchanged:         "claim %s/%s, with PV %s, is %s already\n",
	}[r.Outcome]
	commandline.Printf(w, format, r.Namespace, r.Claim, r.Volume, r.To)
	for _, note := range r.Notes {
		commandline.Printf(w, "  %s\n", note)
	}
	if r.Outcome == ConversionPlanned {
		fmt.Fprintln(w, "Nothing has been changed.")
	}
}

var errConversionTakenOver = errors.New("another run is converting it, or its PV was changed meanwhile; run the command again")

// conversion is one run of convert. It holds the PV, waits until nothing uses the volume, saves the new PV in a
// ConfigMap and deletes the old one. Whether or not those steps succeed, finishOrRollBack then ends the conversion.
//
// A FlexVolume PV must be named after its volume, so the new PV has the old one's name, and the claim need not be
// re-created.
type conversion struct {
	*cluster.Cluster
	Conversion
	log io.Writer

	// findSource, locate and convert set these fields.
	claim    *corev1.PersistentVolumeClaim
	source   *corev1.PersistentVolume
	location Location
	mark     conversionMark
}

func (v *conversion) logf(format string, args ...any) {
	commandline.Printf(v.log, "claim %s/%s: %s\n", v.Namespace, v.Claim, fmt.Sprintf(format, args...))
}

// Convert gives a stopped claim a PV of the other front end, for the same volume. It first finishes or rolls back any
// conversion that an earlier run left unfinished.
func Convert(ctx context.Context, c *cluster.Cluster, namespace, claim string, o ConvertOptions) (Conversion, error) {
	v := &conversion{Cluster: c, log: o.Log, Conversion: Conversion{Namespace: namespace, Claim: claim, To: o.To, Outcome: Unchanged}}
	if err := v.convert(ctx, o.DryRun); err != nil {
		return v.Conversion, fmt.Errorf("claim %s/%s: %w", namespace, claim, err)
	}
	return v.Conversion, nil
}

func (v *conversion) convert(ctx context.Context, dryRun bool) error {
	earlier, err := v.unfinished(ctx)
	switch {
	case err != nil:
		return err
	case len(earlier) > 0 && dryRun:
		v.Outcome, v.Volume = ConversionPlanned, earlier[0].volume.Name
		v.Notes = append(v.Notes, "an earlier conversion is unfinished; a run would first finish it or roll it back")
		return nil
	case len(earlier) > 0:
		if err := v.finishOrRollBack(ctx); err != nil {
			return err
		}
		if earlier[0].To == v.To {
			v.Outcome = Converted
		}
	}
	if err := v.findSource(ctx); err != nil || cluster.FrontEndOf(v.source) == v.To {
		return err
	}
	v.mark = conversionMark{Version: markVersion, To: v.To, Claim: v.claim.UID, Hold: uuid.NewUUID(), Policy: v.source.Spec.PersistentVolumeReclaimPolicy}
	if err := v.check(ctx); err != nil {
		return err
	}
	if v.Outcome = ConversionPlanned; dryRun {
		return nil
	}
	v.Outcome = Converted
	return v.run(ctx)
}

func (v *conversion) run(ctx context.Context) error {
	err := v.hold(ctx)
	if err == nil {
		host.Checkpoint("convert-held")
		err = v.awaitIdle(ctx)
	}
	if err == nil {
		err = v.deleteSource(context.WithoutCancel(ctx))
	}
	if errors.Is(err, errConversionTakenOver) {
		return err
	}
	if err != nil && ctx.Err() != nil {
		err = errInterrupted
	}
	if settleErr := v.finishOrRollBack(ctx); settleErr != nil {
		return errors.Join(err, settleErr)
	}
	// Read the PV to learn the outcome: the deletion may have taken effect even though its response was lost.
	pv, getErr := v.Client.CoreV1().PersistentVolumes().Get(context.WithoutCancel(ctx), v.Volume, metav1.GetOptions{})
	if getErr != nil || cluster.FrontEndOf(pv) == v.To {
		return getErr
	}
	return fmt.Errorf("%w; the claim is as it was", cmp.Or(err, errConversionTakenOver))
}

// hold puts the hold and the mark on the PV. Ctrl-C does not cancel that write, so it cannot arrive after
// finishOrRollBack has read the PV.
func (v *conversion) hold(ctx context.Context) error {
	_, err := updateVolume(context.WithoutCancel(ctx), v.Cluster, v.Volume, func(pv *corev1.PersistentVolume) error {
		if pv.UID != v.source.UID || pv.DeletionTimestamp != nil || !cluster.RefersTo(pv, v.claim.UID) || cluster.IsBeingChanged(pv) {
			return errConversionTakenOver
		}
		v.mark.Policy = pv.Spec.PersistentVolumeReclaimPolicy
		putHold(pv, v.mark.Hold)
		return v.mark.putOn(pv)
	})
	if err != nil {
		return err
	}
	return awaitClaim(ctx, v.Cluster, v.claim, corev1.ClaimLost)
}

// awaitIdle waits for terminating pods to go, and for the volume to be unmounted and detached. It refuses a pod that is
// not terminating.
func (v *conversion) awaitIdle(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, v.Timeout)
	defer cancel()
	lastLogged := ""
	err := swap.Poll(ctx, "its pods to stop", func() (bool, error) {
		stopping, err := v.stoppingPods(ctx)
		if text := podNames(stopping); len(stopping) > 0 && text != lastLogged {
			lastLogged = text
			v.logf("waiting for %s to stop", text)
		}
		return len(stopping) == 0, err
	})
	if err != nil {
		return err
	}
	if err := awaitUnmounted(ctx, v.Cluster, v.location, func(dir string) bool { return !v.location.isJobMount(dir) }, v.logf); err != nil {
		return err
	}
	return v.awaitDetached(ctx)
}

// awaitDetached waits until the controller manager has detached the disk under the old PV's name. If it did so later,
// it could take the disk from a pod that uses the new PV.
func (v *conversion) awaitDetached(ctx context.Context) error {
	name := corev1.UniqueVolumeName(pool.Vendor + "/" + v.location.Pool + "/" + v.Volume)
	if v.To == cluster.Flex {
		name = corev1.UniqueVolumeName("kubernetes.io/csi/" + pool.CSIDriver(v.location.Pool) + "^" + v.location.Volume)
	}
	hasIt := func(node corev1.Node) bool {
		return slices.ContainsFunc(node.Status.VolumesAttached, func(a corev1.AttachedVolume) bool { return a.Name == name })
	}
	return swap.Poll(ctx, "its disk to be detached", func() (bool, error) {
		nodes, err := v.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		return err == nil && !slices.ContainsFunc(nodes.Items, hasIt), err
	})
}

// stoppingPods returns the terminating pods that use the claim. It refuses any other pod that is assigned to a node,
// even one that has not started, because its kubelet would keep using the old PV.
func (v *conversion) stoppingPods(ctx context.Context) (names []string, err error) {
	pods, err := v.Client.CoreV1().Pods(v.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for i := range pods.Items {
		switch pod := &pods.Items[i]; {
		case !usesClaim(pod, v.Claim) || pod.Spec.NodeName == "":
		case pod.DeletionTimestamp == nil:
			return nil, fmt.Errorf("pod %s uses it; stop that first, and whatever would start it again", pod.Name)
		default:
			names = append(names, pod.Name)
		}
	}
	return names, nil
}

// deleteSource saves the new PV and deletes the old one. The deletion has the saved resourceVersion as its
// precondition, so it succeeds only if the hold is still in place.
func (v *conversion) deleteSource(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	return swap.Poll(ctx, "PV "+v.Volume+" to be deleted", func() (bool, error) {
		pv, err := v.Client.CoreV1().PersistentVolumes().Get(ctx, v.Volume, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		if !cluster.RefersTo(pv, v.mark.Hold) {
			return false, errConversionTakenOver
		}
		if pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			return false, fmt.Errorf("the reclaim policy of PV %s was changed meanwhile", pv.Name)
		}
		s := v.swapFor(pv)
		if err := v.save(ctx, s, nil); err != nil {
			return false, err
		}
		host.Checkpoint("convert-saved")
		if err := s.Delete(ctx, pv); err != nil {
			return false, err
		}
		host.Checkpoint("convert-deleted")
		return true, nil
	})
}

// swapFor returns the swap for a PV that has its hold and its mark. The new PV keeps the mark until its reclaim policy
// is restored.
func (v *conversion) swapFor(held *corev1.PersistentVolume) swap.InPlace {
	pv := held.DeepCopy()
	source, _ := pvsource.Of(pv)
	wasProvisioned := cluster.IsProvisionedIn(pv, source.Pool)
	source.CSI = v.To == cluster.CSI
	// CSI refuses these options, and they no longer matter once the volume exists.
	for _, key := range optionkey.Creation() {
		delete(source.Options, key)
	}
	if wasProvisioned {
		pv.Annotations[agent.ProvisionedByAnnotation] = source.Provisioner()
	}
	pv.Spec.PersistentVolumeSource, pv.Spec.ClaimRef.UID = source.Spec(), v.mark.Claim
	pv.ManagedFields, pv.Status = nil, corev1.PersistentVolumeStatus{}
	return swap.InPlace{Client: v.Client, Old: held.UID, To: pv}
}

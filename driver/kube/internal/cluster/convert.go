package cluster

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
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// ConvertOptions are those of convert.
type ConvertOptions struct {
	To     FrontEnd
	DryRun bool

	// Log is told what is being waited for.
	Log io.Writer
}

// ConversionOutcome is what became of the claim.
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
	To        FrontEnd          `json:"to"`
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

// conversion is one run of the command. It holds the PV, sees that nothing uses the volume, saves the new PV and
// deletes the old one. Whatever has happened by then, settle ends it. A FlexVolume's PV must have its volume's name, so
// the new PV has the old one's, and the claim need not be made again.
type conversion struct {
	*Cluster
	Conversion
	log io.Writer

	// These are set by plan.
	claim    *corev1.PersistentVolumeClaim
	source   *corev1.PersistentVolume
	location Location
	mark     conversionMark
}

func (v *conversion) say(format string, args ...any) {
	commandline.Printf(v.log, "claim %s/%s: %s\n", v.Namespace, v.Claim, fmt.Sprintf(format, args...))
}

// Convert gives a stopped claim a PV of the other front end, for the same volume.
// It first finishes, or puts back, what an earlier run has left.
func (c *Cluster) Convert(ctx context.Context, namespace, claim string, o ConvertOptions) (Conversion, error) {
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
		v.Notes = append(v.Notes, "an earlier conversion is unfinished; a run would first finish it or put it back")
		return nil
	case len(earlier) > 0:
		if err := v.settle(ctx); err != nil {
			return err
		}
		if earlier[0].To == v.To {
			v.Outcome = Converted
		}
	}
	if err := v.findSource(ctx); err != nil || frontEndOf(v.source) == v.To {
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
		err = errMoveInterrupted
	}
	if settleErr := v.settle(ctx); settleErr != nil {
		return errors.Join(err, settleErr)
	}
	// A deletion can take effect though its answer is lost.
	pv, getErr := v.Client.CoreV1().PersistentVolumes().Get(context.WithoutCancel(ctx), v.Volume, metav1.GetOptions{})
	if getErr != nil || frontEndOf(pv) == v.To {
		return getErr
	}
	return fmt.Errorf("%w; the claim is as it was", cmp.Or(err, errConversionTakenOver))
}

// hold is not cut short by Ctrl-C, so that no write of it arrives after settle has looked.
func (v *conversion) hold(ctx context.Context) error {
	_, err := v.updateVolume(context.WithoutCancel(ctx), v.Volume, func(pv *corev1.PersistentVolume) error {
		if pv.UID != v.source.UID || pv.DeletionTimestamp != nil || !refersTo(pv, v.claim.UID) || isBeingChanged(pv) {
			return errConversionTakenOver
		}
		v.mark.Policy = pv.Spec.PersistentVolumeReclaimPolicy
		putHold(pv, v.mark.Hold)
		return v.mark.putOn(pv)
	})
	if err != nil {
		return err
	}
	return v.awaitClaim(ctx, v.claim, corev1.ClaimLost)
}

func isBeingChanged(pv *corev1.PersistentVolume) bool {
	return metav1.HasAnnotation(pv.ObjectMeta, moveKey) || metav1.HasAnnotation(pv.ObjectMeta, convertKey)
}

// awaitIdle waits only for pods that have been told to stop, and for their unmounts.
func (v *conversion) awaitIdle(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, v.Timeout)
	defer cancel()
	said := ""
	err := swap.Poll(ctx, "its pods to stop", func() (bool, error) {
		stopping, err := v.stoppingPods(ctx)
		if text := podNames(stopping); len(stopping) > 0 && text != said {
			said = text
			v.say("waiting for %s to stop", text)
		}
		return len(stopping) == 0, err
	})
	if err != nil {
		return err
	}
	if err := v.awaitUnmounted(ctx, v.location, func(dir string) bool { return !v.location.isJobs(dir) }, v.say); err != nil {
		return err
	}
	return v.awaitDetached(ctx)
}

// awaitDetached is for a disk that the controller manager attaches. It could otherwise take the disk from a pod of the new PV.
func (v *conversion) awaitDetached(ctx context.Context) error {
	name := corev1.UniqueVolumeName(pool.Vendor + "/" + v.location.Pool + "/" + v.Volume)
	if v.To == Flex {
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

// stoppingPods refuses any other pod that has a node, even one that has not started: its kubelet would keep to the old PV.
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

// deleteSource deletes the PV only in the state that was saved, and so only if the hold has lasted.
func (v *conversion) deleteSource(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Patience)
	defer cancel()
	return swap.Poll(ctx, "PV "+v.Volume+" to be deleted", func() (bool, error) {
		pv, err := v.Client.CoreV1().PersistentVolumes().Get(ctx, v.Volume, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		if !refersTo(pv, v.mark.Hold) {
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

// creationOptions say how a volume is to be made, or give a name that a PV overrides. CSI refuses them, and the volume exists.
var creationOptions = []string{"name", "size", "requestBytes", "requestMiB", "requestGiB", "fromSnapshot", "fromVolume"}

// swapFor takes the PV with its hold and its mark. The new one keeps the mark until it has its policy back.
func (v *conversion) swapFor(held *corev1.PersistentVolume) swap.InPlace {
	pv := held.DeepCopy()
	source, _ := pvsource.Of(pv)
	wasProvisioned := isProvisionedIn(pv, source.Pool)
	source.CSI = v.To == CSI
	for _, key := range creationOptions {
		delete(source.Options, key)
	}
	if wasProvisioned {
		pv.Annotations[agent.ProvisionedByAnnotation] = source.Provisioner()
	}
	pv.Spec.PersistentVolumeSource, pv.Spec.ClaimRef.UID = source.Spec(), v.mark.Claim
	pv.ManagedFields, pv.Status = nil, corev1.PersistentVolumeStatus{}
	return swap.InPlace{Client: v.Client, Old: held.UID, To: pv}
}

package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/flex"
	"stowage/driver/host"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/swap"
)

// move is the move of one claim. It writes its record, makes the first pass, holds the source, waits for the pods to
// stop, copies the changes and commits the copy to the record. Whether or not those steps succeed, finishOrRollBack
// then ends the move.
type move struct {
	*cluster.Cluster
	moveRecord
	options MoveOptions
	source  *corev1.PersistentVolume
	result  *MovedClaim

	// resumed is set if an earlier run began the move. The fields below are then empty.
	resumed bool

	class *storagev1.StorageClass
	users []claimUser

	// nodeLabels become the new PV's node affinity. zone is the zone of the destination node.
	nodeLabels map[string]string
	zone       string

	// made is the driver's description of the new volume.
	made flex.Volume

	// sentCommit is set once the commit has been sent, since it may have taken effect even if no response came.
	sentCommit bool

	// steps are what --dry-run prints.
	steps []string
}

func (m *move) logf(format string, args ...any) {
	commandline.Printf(m.options.Log, "claim %s/%s: %s\n", m.result.Namespace, m.result.Claim, fmt.Sprintf(format, args...))
}

// newClaim returns the claim as it will be after the move: the old one with the new volume and class.
func (m *move) newClaim() *corev1.PersistentVolumeClaim {
	claim := m.Claim.DeepCopy()
	claim.Spec.VolumeName, claim.Spec.StorageClassName, claim.Spec.Selector = m.To.Volume, new(m.Class), nil
	if m.Resizes {
		claim.Spec.Resources = corev1.VolumeResourceRequirements{Requests: storageOf(m.Size)}
	}
	agent.ClearProvisioningAnnotations(claim)
	delete(claim.Annotations, corev1.BetaStorageClassAnnotation)
	delete(claim.Annotations, cluster.MoveKey)
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, movedFromAnnotation, m.source.Name)
	return claim
}

func storageOf(bytes int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
}

func (m *move) newVolume(made flex.Volume) *corev1.PersistentVolume {
	node := m.To.Node
	if m.To.Shared {
		node = ""
	}
	pv := agent.VolumeFor(m.newClaim(), m.class, m.To.Pool, made, node, m.nodeLabels)
	pv.Spec.PersistentVolumeReclaimPolicy = m.NewPolicy
	return pv
}

func (m *move) swapTo(pv *corev1.PersistentVolume) swap.Swap {
	return swap.Swap{
		Client: m.Client, From: m.source.Name, To: pv, Claim: m.newClaim(), StopsPods: true, KeepsFrom: !m.RemovesSource,
		Command: "move", SavedIn: "the annotation " + cluster.MoveKey + " of PV " + m.source.Name,
	}
}

func (m *move) provisionOptions() (map[string]string, error) {
	claim := m.newClaim()
	claim.Spec.Resources.Requests = storageOf(m.Size)
	options, err := agent.ProvisionOptions(claim, m.class)
	if err != nil {
		return nil, err
	}
	if m.To.Shared {
		options[flex.ZoneKey] = m.zone
	}
	if source, isOurs := pvsource.Of(m.source); isOurs && m.Class == m.source.Spec.StorageClassName {
		agent.SetDefaultFSType(options, source.FSType)
	}
	return options, nil
}

// run carries out the move. It calls together after the first pass, to wait for the moves of other claims, and calls
// failed as soon as it knows that it will not switch the claim.
func (m *move) run(ctx context.Context, together, failed func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if err := m.begin(ctx); err != nil {
		failed()
		m.result.fail(err)
		return
	}
	defer m.keepRenewing(ctx, cancel)()
	host.Checkpoint("move-begun")
	err := m.copy(ctx, together)
	if err == nil {
		err = m.commit(ctx)
	}
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, context.Canceled) {
		err = errInterrupted
	} else if err != nil {
		err = cmp.Or(cause, err)
	}
	if err != nil {
		failed()
	}
	switched, settleErr := m.finishOrRollBack(ctx)
	switch {
	case errors.Is(settleErr, errTakenOver):
		m.result.fail(errors.Join(settleErr, m.withdraw(ctx)))
	case settleErr != nil:
		m.result.fail(errors.Join(err, settleErr))
	case switched:
		m.result.Outcome = Moved
	default:
		m.result.fail(fmt.Errorf("%w; the move was rolled back", cmp.Or(err, errHoldBroken)))
	}
}

// begin writes the record. Ctrl-C does not cancel that write, so that it is always known whether there is a record to
// remove.
func (m *move) begin(ctx context.Context) error {
	if ctx.Err() != nil {
		return errInterrupted
	}
	_, err := updateVolume(context.WithoutCancel(ctx), m.Cluster, m.source.Name, func(pv *corev1.PersistentVolume) error {
		if cluster.IsBeingChanged(pv) {
			return errBeingMoved
		}
		return cmp.Or(m.checkSource(pv), m.putOn(pv))
	})
	return err
}

// checkSource refuses a PV that has been deleted, rebound or resized since the move was planned.
func (m *move) checkSource(pv *corev1.PersistentVolume) error {
	if pv.DeletionTimestamp != nil || !cluster.RefersTo(pv, m.Claim.UID) || !pv.Spec.Capacity.Storage().Equal(*m.source.Spec.Capacity.Storage()) {
		return fmt.Errorf("PV %s has been deleted, rebound or resized meanwhile", pv.Name)
	}
	return nil
}

func (m *move) copy(ctx context.Context, together func()) error {
	options, err := m.provisionOptions()
	if err != nil {
		return err
	}
	m.logf("copying from %s to %s", m.From.String(), m.To.String())
	copied, err := copyVolume(ctx, m.Cluster, copyRequest{
		From: copySource{Node: m.From.Node, Pool: m.From.Pool, Volume: m.From.Volume, Dir: m.From.Dir},
		Node: m.To.Node, Pool: m.To.Pool, Volume: m.To.Volume, Options: options, Relay: m.options.Relay, Progress: m.options.Progress,
	}, func(ctx context.Context) error {
		host.Checkpoint("move-first-pass")
		together()
		return m.stopWriters(ctx)
	})
	if err != nil {
		return err
	}
	host.Checkpoint("move-copied")
	m.result.Bytes, m.result.ChangedBytes, m.made = copied.Bytes, copied.ChangedBytes, copied.Volume
	m.result.Notes = append(m.result.Notes, copied.Notes...)
	return nil
}

var errHoldBroken = errors.New("the claimRef of its PV was changed during the move, so a pod may have written to it since the copy")

// commit creates the new PV, and then stores it in the record. In that order, a refusal of the PV still leaves a move
// that can be rolled back.
func (m *move) commit(ctx context.Context) error {
	pv := m.newVolume(m.made)
	if err := cmp.Or(m.update(ctx, unchanged), m.readClaim(ctx)); err != nil {
		return err
	}
	if !m.holds(m.source) {
		return errHoldBroken
	}
	if err := m.swapTo(pv).CreateVolume(ctx); err != nil {
		return err
	}
	host.Checkpoint("move-volume-created")
	claim := m.Claim
	err := m.update(ctx, func(source *corev1.PersistentVolume, r *moveRecord) error {
		if !r.holds(source) {
			return errHoldBroken
		}
		r.Copy, r.Claim, m.sentCommit = pv, claim, true
		return nil
	})
	host.Checkpoint("move-committed")
	return err
}

// readClaim refreshes m.Claim, so that edits made during the copy are kept.
func (m *move) readClaim(ctx context.Context) error {
	now, err := m.Client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace).Get(ctx, m.Claim.Name, metav1.GetOptions{})
	switch {
	case err != nil || now.UID != m.Claim.UID || now.DeletionTimestamp != nil:
		return cmp.Or(swap.IgnoreNotFound(err), errClaimGone)
	case !now.Spec.Resources.Requests.Storage().Equal(*m.Claim.Spec.Resources.Requests.Storage()):
		return errors.New("the claim has been resized meanwhile")
	}
	m.Claim = forRecord(now)
	return nil
}

func forRecord(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim.ManagedFields, claim.Status = nil, corev1.PersistentVolumeClaimStatus{}
	return claim
}

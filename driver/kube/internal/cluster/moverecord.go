package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

const (
	// moveKey is the annotation of the source's PV that has the record, the label that finds it, and the finalizer that keeps it.
	moveKey = pool.Vendor + "/move"

	// movedFromAnnotation is on a claim that has been moved, and names its former PV.
	movedFromAnnotation = pool.Vendor + "/moved-from"

	recordVersion = 1

	// A run renews its record this often, and another takes over once three renewals are missing.
	renewalPeriod = 2 * time.Second
	takeoverTime  = 3 * renewalPeriod
)

var (
	errBeingMoved      = errors.New("another run is moving it; wait for that to end, or stop it")
	errMoveInterrupted = errors.New("interrupted")
	errTakenOver       = errors.New("another run has taken this move over")
)

// moveRecord is all that is needed to finish a move or to put it back. It is kept on the source's PV, where
// the hold is too, so that one compare-and-swap checks both who has the move and that the hold has lasted.
type moveRecord struct {
	Version int    `json:"version"`
	Command string `json:"command"`

	// Run is the one that may change the record. It is empty once that has given up.
	Run     types.UID `json:"run,omitempty"`
	Renewed time.Time `json:"renewed"`

	// Claim is as it was before the move.
	Claim *corev1.PersistentVolumeClaim `json:"claim"`

	// To has a volume's name that no other attempt uses.
	From  Location `json:"from"`
	To    Location `json:"to"`
	Class string   `json:"class"`
	Size  int64    `json:"size"`

	Resizes       bool `json:"resizes,omitempty"`
	Stops         bool `json:"stops,omitempty"`
	RemovesSource bool `json:"removesSource,omitempty"`

	// Hold is the uid, of no claim, that the source's claimRef has while no pod may start on it.
	Hold types.UID `json:"hold"`

	// OldPolicy is set while the source is retained by the hold. NewPolicy is for the new PV, once that is bound.
	OldPolicy corev1.PersistentVolumeReclaimPolicy `json:"oldPolicy,omitempty"`
	NewPolicy corev1.PersistentVolumeReclaimPolicy `json:"newPolicy"`

	// Copy is the new PV. It is set once the copy is verified, and the move then only goes forward while the hold lasts.
	Copy *corev1.PersistentVolume `json:"copy,omitempty"`

	// OwesClaim is set if the copy was given up after the switch may have deleted the claim.
	OwesClaim bool `json:"owesClaim,omitempty"`

	// Switched is set once only the source is left to see to.
	Switched bool `json:"switched,omitempty"`
}

func (r *moveRecord) holds(source *corev1.PersistentVolume) bool {
	return refersTo(source, r.Hold)
}

// recordOf returns nil for a PV that is not being moved.
func recordOf(pv *corev1.PersistentVolume) (r *moveRecord, err error) {
	text, found := pv.Annotations[moveKey]
	if !found {
		return r, nil
	}
	if err := json.Unmarshal([]byte(text), &r); err != nil || r == nil || r.Version != recordVersion || r.Claim == nil || r.Claim.Spec.VolumeName != pv.Name {
		return nil, fmt.Errorf("the annotation %s of PV %s cannot be read; use the kubectl-stowage that began that move", moveKey, pv.Name)
	}
	return r, nil
}

func (r *moveRecord) putOn(pv *corev1.PersistentVolume) error {
	r.Renewed = time.Now().UTC()
	text, err := json.Marshal(r)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, moveKey, string(text))
	metav1.SetMetaDataLabel(&pv.ObjectMeta, moveKey, "")
	if pv.DeletionTimestamp == nil && !slices.Contains(pv.Finalizers, moveKey) {
		pv.Finalizers = append(pv.Finalizers, moveKey)
	}
	return err
}

// updateVolume changes a PV by compare-and-swap, and returns what was stored.
func (c *Cluster) updateVolume(ctx context.Context, name string, change func(*corev1.PersistentVolume) error) (stored *corev1.PersistentVolume, err error) {
	ctx, cancel := context.WithTimeout(ctx, swap.Patience)
	defer cancel()
	err = swap.Poll(ctx, "a change to PV "+name, func() (bool, error) {
		pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
		if err == nil {
			err = change(pv)
		}
		if err == nil {
			stored, err = c.Client.CoreV1().PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
		}
		return true, err
	})
	return stored, err
}

// updateRecord changes the source and its record, unless another run has taken them over.
func (c *Cluster) updateRecord(ctx context.Context, source string, run types.UID, change func(*corev1.PersistentVolume, *moveRecord) error) (*corev1.PersistentVolume, error) {
	pv, err := c.updateVolume(ctx, source, func(pv *corev1.PersistentVolume) error {
		r, err := recordOf(pv)
		if err != nil || r == nil || r.Run != run {
			return cmp.Or(err, errTakenOver)
		}
		if err := change(pv, r); err != nil {
			return err
		}
		return r.putOn(pv)
	})
	if apierrors.IsNotFound(err) {
		return nil, errTakenOver // and finished
	}
	return pv, err
}

func unchanged(*corev1.PersistentVolume, *moveRecord) error { return nil }

// update is updateRecord, and keeps m's own copies current.
func (m *move) update(ctx context.Context, change func(*corev1.PersistentVolume, *moveRecord) error) error {
	pv, err := m.updateRecord(ctx, m.source.Name, m.Run, change)
	if err != nil {
		return err
	}
	r, err := recordOf(pv)
	if err != nil || r == nil {
		return cmp.Or(err, errors.New("an admission rule removes the annotation "+moveKey))
	}
	m.source, m.moveRecord = pv, *r
	return nil
}

// keepRenewing shows other runs that this one is alive, until stop is called. No step relies on
// that for its safety, since a run that has been taken over can change neither the record nor the hold.
func (m *move) keepRenewing(ctx context.Context, takenOver func(error)) (stop func()) {
	ctx, stop = context.WithCancel(context.WithoutCancel(ctx))
	source, run := m.source.Name, m.Run
	go func() {
		for ticks := time.Tick(renewalPeriod); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			if _, err := m.updateRecord(ctx, source, run, unchanged); errors.Is(err, errTakenOver) {
				takenOver(err)
				return
			}
		}
	}()
	return stop
}

// takeOver makes an earlier run's move this one's, unless that run shows that it is alive.
// It compares no clocks, since the machines' may differ.
func (m *move) takeOver(ctx context.Context) error {
	if m.Run != "" {
		m.say("an earlier move is unfinished; waiting %s to see whether it still runs", takeoverTime)
		select {
		case <-ctx.Done():
			return errMoveInterrupted
		case <-time.After(takeoverTime):
		}
	}
	run := uuid.NewUUID()
	_, err := m.updateRecord(ctx, m.source.Name, m.Run, func(_ *corev1.PersistentVolume, r *moveRecord) error {
		if !r.Renewed.Equal(m.Renewed) {
			return errBeingMoved
		}
		r.Run = run
		return nil
	})
	if errors.Is(err, errTakenOver) {
		return errBeingMoved
	}
	m.Run = run
	return err
}

// dropRecord ends the move, with a last change to the source.
func (m *move) dropRecord(ctx context.Context, change func(*corev1.PersistentVolume)) error {
	_, err := m.updateVolume(ctx, m.source.Name, func(pv *corev1.PersistentVolume) error {
		if r, err := recordOf(pv); err != nil || r == nil || r.Run != m.Run {
			return cmp.Or(err, errTakenOver)
		}
		change(pv)
		delete(pv.Annotations, moveKey)
		delete(pv.Labels, moveKey)
		pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == moveKey })
		return nil
	})
	return swap.IgnoreNotFound(err)
}

// beingMoved returns the PVs that have a record.
func (c *Cluster) beingMoved(ctx context.Context) ([]corev1.PersistentVolume, error) {
	list, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{LabelSelector: moveKey})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

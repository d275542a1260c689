package migrate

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

	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

const (
	// movedFromAnnotation on a moved claim names its former PV.
	movedFromAnnotation = pool.Vendor + "/moved-from"

	recordVersion = 1

	// A run renews its record every renewalPeriod. Another run may take over once three renewals have been missed.
	renewalPeriod = 2 * time.Second
	takeoverTime  = 3 * renewalPeriod
)

var (
	errBeingMoved  = errors.New("another run is moving it; wait for that to end, or stop it")
	errInterrupted = errors.New("interrupted")
	errTakenOver   = errors.New("another run has taken this move over")
)

// moveRecord holds everything that is needed to finish a move or roll it back. It is stored on the source PV, like the
// hold, so that one compare-and-swap checks both which run owns the move and that the hold is still in place.
type moveRecord struct {
	Version int    `json:"version"`
	Command string `json:"command"`

	// Run identifies the run that owns the move, and that alone may change the record. It is empty if that run has
	// given up.
	Run     types.UID `json:"run,omitempty"`
	Renewed time.Time `json:"renewed"`

	// Claim is the claim as it was before the move.
	Claim *corev1.PersistentVolumeClaim `json:"claim"`

	// To.Volume is unique to this attempt, so no two attempts share a destination volume.
	From  Location `json:"from"`
	To    Location `json:"to"`
	Class string   `json:"class"`
	Size  int64    `json:"size"`

	Resizes       bool `json:"resizes,omitempty"`
	Stops         bool `json:"stops,omitempty"`
	RemovesSource bool `json:"removesSource,omitempty"`

	// Hold is the UID that the source's claimRef has while it is held. No claim has it.
	Hold types.UID `json:"hold"`

	// OldPolicy is the source's own reclaim policy, and is set while the hold has replaced that with Retain. NewPolicy
	// is given to the new PV once that is bound.
	OldPolicy corev1.PersistentVolumeReclaimPolicy `json:"oldPolicy,omitempty"`
	NewPolicy corev1.PersistentVolumeReclaimPolicy `json:"newPolicy"`

	// Copy is the new PV. Setting it commits the move: it is set once the copy is verified, and from then on the move
	// is finished and not rolled back, provided that the hold and the copy still exist.
	Copy *corev1.PersistentVolume `json:"copy,omitempty"`

	// OwesClaim is set if a committed move is being rolled back. The switch may have deleted the claim, which must then
	// be re-created.
	OwesClaim bool `json:"owesClaim,omitempty"`

	// Switched is set once the claim is bound to the new PV, and only the source remains to be cleaned up.
	Switched bool `json:"switched,omitempty"`
}

func (r *moveRecord) holds(source *corev1.PersistentVolume) bool {
	return cluster.RefersTo(source, r.Hold)
}

// recordOf returns a PV's move record, or nil if it is not being moved.
func recordOf(pv *corev1.PersistentVolume) (r *moveRecord, err error) {
	text, found := pv.Annotations[cluster.MoveKey]
	if !found {
		return r, nil
	}
	if err := json.Unmarshal([]byte(text), &r); err != nil || r == nil || r.Version != recordVersion || r.Claim == nil || r.Claim.Spec.VolumeName != pv.Name {
		return nil, fmt.Errorf("the annotation %s of PV %s cannot be read; use the kubectl-stowage that began that move", cluster.MoveKey, pv.Name)
	}
	return r, nil
}

func (r *moveRecord) putOn(pv *corev1.PersistentVolume) error {
	r.Renewed = time.Now().UTC()
	text, err := json.Marshal(r)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, cluster.MoveKey, string(text))
	metav1.SetMetaDataLabel(&pv.ObjectMeta, cluster.MoveKey, "")
	if pv.DeletionTimestamp == nil && !slices.Contains(pv.Finalizers, cluster.MoveKey) {
		pv.Finalizers = append(pv.Finalizers, cluster.MoveKey)
	}
	return err
}

// updateVolume changes a PV by compare-and-swap, retrying conflicts, and returns the stored PV.
func updateVolume(ctx context.Context, c *cluster.Cluster, name string, change func(*corev1.PersistentVolume) error) (stored *corev1.PersistentVolume, err error) {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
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

// updateRecord changes the source PV and its record. It returns errTakenOver if run no longer owns the move.
func updateRecord(ctx context.Context, c *cluster.Cluster, source string, run types.UID, change func(*corev1.PersistentVolume, *moveRecord) error) (*corev1.PersistentVolume, error) {
	pv, err := updateVolume(ctx, c, source, func(pv *corev1.PersistentVolume) error {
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
		return nil, errTakenOver // the other run has already finished it
	}
	return pv, err
}

func unchanged(*corev1.PersistentVolume, *moveRecord) error { return nil }

// update calls updateRecord, and refreshes m's copies of the PV and the record.
func (m *move) update(ctx context.Context, change func(*corev1.PersistentVolume, *moveRecord) error) error {
	pv, err := updateRecord(ctx, m.Cluster, m.source.Name, m.Run, change)
	if err != nil {
		return err
	}
	r, err := recordOf(pv)
	if err != nil || r == nil {
		return cmp.Or(err, errors.New("an admission rule removes the annotation "+cluster.MoveKey))
	}
	m.source, m.moveRecord = pv, *r
	return nil
}

// keepRenewing renews the record, as a lease, until stop is called. Safety does not depend on it: a run that has been
// taken over can change neither the record nor the hold.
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
			if _, err := updateRecord(ctx, m.Cluster, source, run, unchanged); errors.Is(err, errTakenOver) {
				takenOver(err)
				return
			}
		}
	}()
	return stop
}

// takeOver makes this run the owner of an earlier run's move, unless that run renews its record meanwhile. It watches
// for a renewal instead of comparing timestamps, since the machines' clocks may differ.
func (m *move) takeOver(ctx context.Context) error {
	if m.Run != "" {
		m.logf("an earlier move is unfinished; waiting %s to see whether it still runs", takeoverTime)
		select {
		case <-ctx.Done():
			return errInterrupted
		case <-time.After(takeoverTime):
		}
	}
	run := uuid.NewUUID()
	_, err := updateRecord(ctx, m.Cluster, m.source.Name, m.Run, func(_ *corev1.PersistentVolume, r *moveRecord) error {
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

// dropRecord ends the move. It removes the record from the source PV, and applies change in the same write.
func (m *move) dropRecord(ctx context.Context, change func(*corev1.PersistentVolume)) error {
	_, err := updateVolume(ctx, m.Cluster, m.source.Name, func(pv *corev1.PersistentVolume) error {
		if r, err := recordOf(pv); err != nil || r == nil || r.Run != m.Run {
			return cmp.Or(err, errTakenOver)
		}
		change(pv)
		delete(pv.Annotations, cluster.MoveKey)
		delete(pv.Labels, cluster.MoveKey)
		pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == cluster.MoveKey })
		return nil
	})
	return swap.IgnoreNotFound(err)
}

// listMoveSources returns the PVs that have a move record.
func listMoveSources(ctx context.Context, c *cluster.Cluster) ([]corev1.PersistentVolume, error) {
	list, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{LabelSelector: cluster.MoveKey})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

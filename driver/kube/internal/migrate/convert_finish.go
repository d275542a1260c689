package migrate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/driver/host"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

const (
	markVersion = 1

	// savedKey is the key in the ConfigMap that holds the saved new PV.
	savedKey = "volume.json"
)

// conversionMark records a conversion on its PV: first the old one, and then the new. It is there from the hold until
// the reclaim policy is restored.
type conversionMark struct {
	Version int              `json:"version"`
	To      cluster.FrontEnd `json:"to"`
	Claim   types.UID        `json:"claim"`

	// Hold is unique to one run. Any run may lift it, and the old PV can be deleted only while it is in place, so runs
	// never need to wait for each other.
	Hold types.UID `json:"hold"`

	Policy corev1.PersistentVolumeReclaimPolicy `json:"policy"`
}

func (m conversionMark) putOn(pv *corev1.PersistentVolume) error {
	text, err := json.Marshal(m)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, cluster.ConvertKey, string(text))
	metav1.SetMetaDataLabel(&pv.ObjectMeta, cluster.ConvertKey, "")
	return err
}

func markOf(pv *corev1.PersistentVolume) (m conversionMark, err error) {
	if err := json.Unmarshal([]byte(pv.Annotations[cluster.ConvertKey]), &m); err != nil || m.Version != markVersion {
		return m, fmt.Errorf("the annotation %s of PV %s cannot be read; use the kubectl-stowage that began that conversion", cluster.ConvertKey, pv.Name)
	}
	return m, nil
}

// save stores the new PV in a ConfigMap, for the interval in which neither PV exists. The saved PV has the old one's
// UID. It is kept in the agents' namespace and not on the claim, whose owner could otherwise edit it and have an
// arbitrary PV created.
func (v *conversion) save(ctx context.Context, s swap.InPlace, dryRun []string) error {
	text, err := json.Marshal(s.To)
	if err != nil {
		return err
	}
	saved := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: pool.Vendor + "-convert-" + string(v.mark.Hold), Labels: map[string]string{cluster.ConvertKey: ""}},
		Data:       map[string]string{savedKey: string(text)},
	}
	client := v.Client.CoreV1().ConfigMaps(v.AgentNamespace)
	if _, err = client.Create(ctx, saved, metav1.CreateOptions{DryRun: dryRun}); apierrors.IsAlreadyExists(err) {
		_, err = client.Update(ctx, saved, metav1.UpdateOptions{DryRun: dryRun})
	}
	return err
}

// unfinishedConversion is a PV that has a mark. If the PV is a saved copy, savedIn names its ConfigMap.
type unfinishedConversion struct {
	conversionMark
	volume  *corev1.PersistentVolume
	savedIn string

	// err is set if the mark cannot be read.
	err error
}

// listConversions returns all unfinished conversions: first the saved PVs, and then the real ones.
func listConversions(ctx context.Context, c *cluster.Cluster) (all []unfinishedConversion, err error) {
	saved, err := c.Client.CoreV1().ConfigMaps(c.AgentNamespace).List(ctx, metav1.ListOptions{LabelSelector: cluster.ConvertKey})
	if err != nil {
		return nil, err
	}
	for _, file := range saved.Items {
		u := unfinishedConversion{volume: &corev1.PersistentVolume{}, savedIn: file.Name}
		if err := json.Unmarshal([]byte(file.Data[savedKey]), u.volume); err != nil {
			u.err = fmt.Errorf("ConfigMap %s/%s has no PV that can be read: %w", file.Namespace, file.Name, err)
		} else {
			u.conversionMark, u.err = markOf(u.volume)
		}
		all = append(all, u)
	}
	marked, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{LabelSelector: cluster.ConvertKey})
	if err != nil {
		return nil, err
	}
	for i := range marked.Items {
		u := unfinishedConversion{volume: &marked.Items[i]}
		u.conversionMark, u.err = markOf(u.volume)
		all = append(all, u)
	}
	return all, nil
}

// unfinished returns the unfinished conversions of this run's claim.
func (v *conversion) unfinished(ctx context.Context) ([]unfinishedConversion, error) {
	all, err := listConversions(ctx, v.Cluster)
	all = slices.DeleteFunc(all, func(u unfinishedConversion) bool { return cluster.ClaimOf(u.volume) != v.Namespace+"/"+v.Claim })
	for _, u := range all {
		err = errors.Join(err, u.err)
	}
	return all, err
}

// finishOrRollBack ends the claim's conversion from whatever step it has reached, even after Ctrl-C. It decides from
// the cluster's state alone: it finishes if the old PV has been deleted, and otherwise rolls back.
func (v *conversion) finishOrRollBack(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	for {
		left, err := v.unfinished(ctx)
		switch {
		case err != nil:
		case len(left) == 0:
			return nil
		case left[0].savedIn != "":
			err = v.resolveSaved(ctx, left[0])
		default:
			err = v.release(ctx, left[0])
		}
		// errVolumeChanged means that another run has got further, so read the state again.
		if err != nil && !errors.Is(err, errVolumeChanged) {
			return fmt.Errorf("%w; the conversion is unfinished, and the same command resumes it", err)
		}
	}
}

var errVolumeChanged = errors.New("the PV has been deleted or replaced")

// change updates u's PV. It returns errVolumeChanged if that PV has been deleted or replaced.
func (v *conversion) change(ctx context.Context, u unfinishedConversion, change func(*corev1.PersistentVolume) error) error {
	_, err := updateVolume(ctx, v.Cluster, u.volume.Name, func(pv *corev1.PersistentVolume) error {
		if pv.UID != u.volume.UID {
			return errVolumeChanged
		}
		return change(pv)
	})
	if apierrors.IsNotFound(err) {
		return errVolumeChanged
	}
	return err
}

func (u unfinishedConversion) liftHold(pv *corev1.PersistentVolume) {
	if cluster.RefersTo(pv, u.Hold) {
		pv.Spec.ClaimRef.UID = u.Claim
	}
}

// resolveSaved lifts the hold if the old PV has not been deleted, and otherwise creates the new PV. Either way the
// ConfigMap is then no longer needed, and is deleted.
func (v *conversion) resolveSaved(ctx context.Context, u unfinishedConversion) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	err := v.change(ctx, u, func(pv *corev1.PersistentVolume) error {
		if pv.DeletionTimestamp != nil {
			return errVolumeChanged
		}
		u.liftHold(pv)
		return nil
	})
	if errors.Is(err, errVolumeChanged) {
		err = swap.InPlace{Client: v.Client, Old: u.volume.UID, To: u.volume}.Create(ctx)
		host.Checkpoint("convert-created")
	}
	if err != nil {
		return err
	}
	return swap.IgnoreNotFound(v.Client.CoreV1().ConfigMaps(v.AgentNamespace).Delete(ctx, u.savedIn, metav1.DeleteOptions{}))
}

// release binds the claim to its PV again, and then restores the PV's reclaim policy and removes the mark.
func (v *conversion) release(ctx context.Context, u unfinishedConversion) error {
	if err := v.change(ctx, u, func(pv *corev1.PersistentVolume) error {
		// The run that owns this hold has deleted the PV, and may have saved the new one after the ConfigMaps were
		// listed.
		if pv.DeletionTimestamp != nil && cluster.RefersTo(pv, u.Hold) {
			return errConversionTakenOver
		}
		u.liftHold(pv)
		return nil
	}); err != nil {
		return err
	}
	claim, err := v.Client.CoreV1().PersistentVolumeClaims(v.Namespace).Get(ctx, v.Claim, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && claim.UID != u.Claim {
		err = errClaimGone
	} else if err == nil {
		err = awaitRebound(ctx, v.Cluster, claim)
	}
	isClaimGone := errors.Is(err, errClaimGone)
	if isClaimGone {
		v.logf("it was deleted during the conversion, so PV %s is retained, with its data", u.volume.Name)
	} else if err != nil {
		return err
	}
	host.Checkpoint("convert-bound")
	return onceBound(ctx, u.volume.Name, func(ctx context.Context) error {
		return v.change(ctx, u, func(pv *corev1.PersistentVolume) error {
			switch {
			case pv.Annotations[cluster.ConvertKey] != u.volume.Annotations[cluster.ConvertKey]:
				return errVolumeChanged
			case isClaimGone:
			case pv.Status.Phase != corev1.VolumeBound:
				return errNotBound
			default:
				pv.Spec.PersistentVolumeReclaimPolicy = u.Policy
			}
			delete(pv.Annotations, cluster.ConvertKey)
			delete(pv.Labels, cluster.ConvertKey)
			return nil
		})
	})
}

// Package adopt turns the PVs of in-tree plugins, and of two FlexVolume drivers for
// CIFS, into Stowage's, over the same storage. It changes only objects in the API.
package adopt

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"stowage/driver/host"
	"stowage/driver/kube/internal/swap"
)

const (
	adoptedFrom = "stowage/adopted-from"
	migratedTo  = "pv.kubernetes.io/migrated-to"
)

// Cluster is where volumes are adopted.
type Cluster struct {
	Client kubernetes.Interface

	// Dir holds a file for each volume: the original objects, and what replaces them.
	Dir string
}

// Adopt plans, and with apply carries out, the adoption of the named volumes,
// or of all but those of nfs and CIFS. It finishes those that an earlier run began, and
// leaves as it is any volume that it can tell it would not finish.
func (c Cluster) Adopt(ctx context.Context, names []string, apply bool) (*Report, error) {
	identity, err := c.identity(ctx)
	if err != nil {
		return nil, err
	}
	begun, err := c.loadAll(identity)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		if names, err = c.candidates(ctx, begun); err != nil {
			return nil, err
		}
	}
	report := &Report{Volumes: []Step{}, Pools: map[string]string{}}
	for _, name := range names {
		s, err := begun[name], error(nil)
		if s == nil {
			s, err = c.plan(ctx, name, identity)
		} else if !s.Done {
			err = c.catchUp(ctx, s, name, s.Adopted)
		}
		if err == nil && !s.Done {
			err = c.forward(s).Check(ctx)
		}
		switch {
		case err != nil, !apply && !s.Done:
			report.add(name, s, Planned, err)
		case s.Done:
			report.add(name, s, Adopted, nil)
		default:
			report.add(name, s, Adopted, c.adopt(ctx, s))
		}
	}
	return report, nil
}

func (c Cluster) candidates(ctx context.Context, begun map[string]*saved) ([]string, error) {
	all, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	names := slices.Collect(maps.Keys(begun))
	for i := range all.Items {
		if isAdoptedUnnamed(&all.Items[i]) {
			names = append(names, all.Items[i].Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func (c Cluster) plan(ctx context.Context, name, identity string) (*saved, error) {
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, err
	case !isAdoptable(pv):
		return nil, errors.New("it is not an in-tree rbd, cephfs, nfs, glusterfs, portworxVolume, quobyte, photonPersistentDisk or flocker, " +
			"nor a FlexVolume of fstab/cifs or microsoft.com/smb")
	case pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode == corev1.PersistentVolumeBlock:
		return nil, errors.New("FlexVolume has no raw block volumes")
	case pv.DeletionTimestamp != nil:
		return nil, errors.New("it is being deleted")
	}
	src, err := c.sourceOf(ctx, pv)
	if err != nil {
		return nil, err
	}
	poolName, text, err := src.pool()
	if err != nil {
		return nil, err
	}
	s := &saved{Cluster: identity, Volume: pv, Adopted: src.volume(pv, poolName), PoolText: text, Notes: src.notes}
	if s.Claim, err = swap.ClaimOf(ctx, c.Client, pv); err != nil {
		return nil, err
	}
	if s.Claim != nil && s.Claim.DeletionTimestamp != nil {
		return s, errors.New("its claim is being deleted")
	}
	return s, nil
}

func (c Cluster) adopt(ctx context.Context, s *saved) error {
	if err := c.save(s); err != nil {
		return err
	}
	host.Checkpoint("adopt-saved")
	if err := carryOut(ctx, c.forward(s)); err != nil {
		return err
	}
	s.Done = true
	return c.save(s)
}

// Undo restores the original objects of the named volumes, or of all that were saved.
func (c Cluster) Undo(ctx context.Context, names []string) (*Report, error) {
	identity, err := c.identity(ctx)
	if err != nil {
		return nil, err
	}
	all, err := c.loadAll(identity)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		names = slices.Sorted(maps.Keys(all))
	}
	report := &Report{Volumes: []Step{}, Pools: map[string]string{}}
	for _, name := range names {
		if s := all[name]; s == nil {
			report.add(name, nil, Failed, fmt.Errorf("%s has no saved copy of it; pass the --dir that adopt used", c.Dir))
		} else {
			report.add(name, s, Restored, c.undo(ctx, s))
		}
	}
	return report, nil
}

func (c Cluster) undo(ctx context.Context, s *saved) error {
	if err := c.catchUp(ctx, s, s.Adopted.Name, s.Volume); err != nil {
		return err
	}
	if err := c.backward(s).Check(ctx); err != nil {
		return err
	}
	// It is under way again, so that either direction can resume.
	s.Done = false
	if err := c.save(s); err != nil {
		return err
	}
	if err := carryOut(ctx, c.backward(s)); err != nil {
		return err
	}
	return os.Remove(c.file(s.Volume.Name))
}

// catchUp brings the saved objects up to date with the volume that is to be
// replaced. A claim made from an old copy could name an owner that has since
// gone, and be garbage-collected.
func (c Cluster) catchUp(ctx context.Context, s *saved, from string, to *corev1.PersistentVolume) error {
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, from, metav1.GetOptions{})
	if apierrors.IsNotFound(err) && !s.Done {
		return nil
	} else if err != nil {
		return fmt.Errorf("volume %s cannot be read: %w", from, err)
	}
	claim, err := swap.ClaimOf(ctx, c.Client, pv)
	if err != nil {
		return err
	}
	same := claim == nil && s.Claim == nil || claim != nil && s.Claim != nil && claim.Namespace == s.Claim.Namespace && claim.Name == s.Claim.Name
	deleting := claim != nil && claim.DeletionTimestamp != nil
	switch {
	case !s.Done && (claim == nil || same && deleting):
		return nil // an earlier run got this far
	case !same || deleting:
		return errors.New("its claim has been deleted or replaced since it was saved")
	}
	s.Claim, to.Spec.Capacity = claim, pv.Spec.Capacity
	return nil
}

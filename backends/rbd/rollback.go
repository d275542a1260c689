package rbd

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"stowage/backends"
	"stowage/driver/host"
)

// Ceph cannot exchange two images. So a rollback makes its draft the volume's
// successor, and removing the volume is the commit: from then on, whichever node
// looks for the volume finds the successor, and gives it the volume's name.
const successorPrefix = "stowage-successor."

var _ backends.Reverter = backend{}

func (i image) successor() image { return i.image(i.key, successorPrefix+i.name) }

// settledLabels is labels, once any rollback that has been committed is finished.
func (i image) settledLabels(ctx context.Context) (backends.Labels, error) {
	labels, err := i.labels(ctx)
	if !errors.Is(err, backends.ErrNotFound) {
		return labels, err
	}
	if _, failure := i.successor().info(ctx); failure != nil {
		return labels, cmp.Or(unlessMissing(failure), err)
	}
	renameErr := i.promoteSuccessor(ctx) // it fails if another node was first
	if labels, err = i.labels(ctx); errors.Is(err, backends.ErrNotFound) && renameErr != nil {
		return labels, backends.ErrUnavailable.Errorf("the rollback of image %s is unfinished; try again: %s", i.name, renameErr.Error())
	}
	return labels, err
}

func (i image) promoteSuccessor(ctx context.Context) error {
	_, err := i.rbd(ctx, "rename", i.successor().name, i.spec())
	return err
}

// dropSuccessor removes that of a rollback which was never committed. The caller has the fence.
func (i image) dropSuccessor(ctx context.Context) error {
	successor, err := i.successor().info(ctx)
	if err != nil {
		return unlessMissing(err)
	}
	// A rename that was cut short leaves one image with both names.
	if present, err := i.info(ctx); err != nil || present.ID == successor.ID {
		return err
	}
	return i.successor().remove(ctx)
}

// settleRollback finishes or undoes one that this node has left.
func (i image) settleRollback(ctx context.Context) error {
	if _, err := i.settledLabels(ctx); err != nil {
		return unlessMissing(err)
	}
	if _, isUs, err := i.holder(ctx); !isUs {
		return err // any successor may be another node's by now
	}
	return i.dropSuccessor(ctx)
}

// LastUse goes by the clients that last had the image, whose addresses are never used twice.
func (b backend) LastUse(ctx context.Context, v backends.Volume) (string, error) {
	i := b.imageOf(v)
	if _, open, err := b.states.Read(v.Key); open || err != nil {
		return "", cmp.Or(err, backends.ErrInUse.Errorf("image %s is open on this node; unmount or detach it first", v.Key))
	}
	if h, isUs, err := i.holder(ctx); err != nil {
		return "", err
	} else if h.Cookie != "" && !isUs {
		return "", i.heldBy(ctx, h)
	}
	info, err := i.info(ctx)
	if err != nil {
		return "", err
	}
	_, clients, err := i.registeredClients(ctx)
	return fmt.Sprint(info.ID, clients), err
}

// Draft stays pending, so that a sweep removes it.
func (b backend) Draft(ctx context.Context, r backends.Rollback, progress func(done, total int64)) error {
	draft, err := b.draftOf(ctx, r.DraftKey)
	if err != nil {
		return err
	}
	if err := b.notePending(r.DraftKey, pending{Parent: r.Snapshot.Key}); err != nil {
		return err
	}
	from := backends.CloneSource{Volume: r.Snapshot, Progress: progress, Hold: func(capture func() error) error { return capture() }}
	return draft.cloneFrom(ctx, from, backends.Spec{Size: r.Volume.Size}, flattenAt)
}

// Swap has the fence and the lock on the labels throughout.
func (b backend) Swap(ctx context.Context, r backends.Rollback, s backends.Swap) error {
	i := b.imageOf(r.Volume)
	draft, err := b.draftOf(ctx, r.DraftKey)
	if err != nil {
		return err
	}
	return b.pend(ctx, i.key, pending{RollingBack: true}, func() error {
		if _, err := i.takeFence(ctx); err != nil {
			return err
		}
		host.Checkpoint("fenced")
		if err := i.lockLabels(ctx); err != nil {
			return err
		}
		leased, cancel := context.WithTimeout(ctx, labelsLease/2)
		defer cancel()
		if err := s.Check(); err != nil {
			return err
		}
		if err := i.appoint(leased, draft, s.Labels); err != nil {
			return err
		}
		if err := i.retire(leased, r.Volume, s.Kept); err != nil {
			return err
		}
		host.Checkpoint("volume-withdrawn")
		if _, err = i.settledLabels(ctx); err == nil {
			err = cmp.Or(i.unlockLabels(ctx), i.dropFence(ctx))
		}
		if err != nil {
			return fmt.Errorf("the volume is rolled back, and what it held is %s; run `stowage gc` to free it: %w", s.Kept.Labels.Name, err)
		}
		return nil
	})
}

// appoint makes the draft the image's successor.
func (i image) appoint(ctx context.Context, draft image, labels backends.Labels) error {
	text, err := i.labelsText(ctx)
	if err != nil {
		return err
	}
	err = host.EditLabels(i.labelsPlace(), text, backends.Replace(labels), func(edited string) error {
		text = edited
		return nil
	})
	if err != nil {
		return err
	}
	if err := cmp.Or(draft.storeLabels(ctx, text), i.dropSuccessor(ctx)); err != nil {
		return err
	}
	_, err = draft.rbd(ctx, "rename", draft.name, i.successor().spec())
	return err
}

// retire takes a snapshot of the image and removes it, which leaves it in the trash for as long as that snapshot needs it.
func (i image) retire(ctx context.Context, v backends.Volume, kept backends.Spec) error {
	if _, err := i.Lookup(ctx, kept.Key); !errors.Is(err, backends.ErrNotFound) {
		return cmp.Or(err, backends.ErrUnavailable.Errorf("another node has just made %s; try again", kept.Labels.Name))
	}
	if err := i.removeDraftSnapshots(ctx); err != nil {
		return err
	}
	// There is no time to flatten it under the lock, and no need: the image gets no more snapshots.
	if _, err := i.clone(ctx, backends.CloneSource{Volume: v, Hold: func(capture func() error) error { return capture() }}, kept, refuseAt); err != nil {
		return err
	}
	// This node may have been taken for dead meanwhile.
	if _, isUs, err := i.holder(ctx); !isUs {
		return cmp.Or(err, backends.ErrInUse.Errorf("the volume was taken over just now; try again"))
	}
	if err := i.remove(ctx); errors.Is(err, backends.ErrInUse) {
		return errors.Join(err, i.Delete(ctx, kept.Key))
	} else if err != nil {
		return fmt.Errorf("the volume may or may not be rolled back, and what it held is %s: %w", kept.Labels.Name, err)
	}
	return nil
}

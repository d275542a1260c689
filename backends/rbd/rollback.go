package rbd

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"stowage/backends"
	"stowage/driver/host"
)

// Ceph cannot exchange two images in one step. So a rollback renames its draft to be the volume's
// successor, and commits by removing the volume's image. From then on, any node that looks for
// the volume finds only the successor, and finishes the rollback by renaming that.
const successorPrefix = "stowage-successor."

func (i image) successor() image { return i.image(i.key, successorPrefix+i.name) }

// labelsAfterRollback finishes any rollback that has been committed, and returns the image's labels.
func (i image) labelsAfterRollback(ctx context.Context) (backends.Labels, error) {
	labels, err := i.labels(ctx)
	if !errors.Is(err, backends.ErrNotFound) {
		return labels, err
	}
	if _, failure := i.successor().info(ctx); failure != nil {
		return labels, cmp.Or(ignoreNotFound(failure), err)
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

// dropSuccessor removes the successor that an uncommitted rollback has left. The caller has the fence.
func (i image) dropSuccessor(ctx context.Context) error {
	successor, err := i.successor().info(ctx)
	if err != nil {
		return ignoreNotFound(err)
	}
	// A rename that was cut short leaves one image with both names.
	if present, err := i.info(ctx); err != nil || present.ID == successor.ID {
		return err
	}
	return i.successor().remove(ctx)
}

// recoverRollback finishes an interrupted rollback of this node's if it was committed, and otherwise undoes it.
func (i image) recoverRollback(ctx context.Context) error {
	if _, err := i.labelsAfterRollback(ctx); err != nil {
		return ignoreNotFound(err)
	}
	if _, isUs, err := i.holder(ctx); !isUs {
		return err // any successor may be another node's by now
	}
	return i.dropSuccessor(ctx)
}

// LastUse returns the image's ID and the addresses of the clients that last mapped it.
// Ceph never reuses a client's address, so the result changes with every use.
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

// Draft leaves its pending file in place, so that a later Sweep removes a draft that was never used.
func (b backend) Draft(ctx context.Context, r backends.Rollback, progress func(done, total int64)) error {
	draft, err := b.draftOf(ctx, r.DraftKey)
	if err != nil {
		return err
	}
	if err := b.writePending(r.DraftKey, pending{Parent: r.Snapshot.Key}); err != nil {
		return err
	}
	from := backends.CloneSource{Volume: r.Snapshot, Progress: progress, Hold: func(capture func() error) error { return capture() }}
	return draft.cloneFrom(ctx, from, backends.Spec{Size: r.Volume.Size}, flattenAt)
}

// Swap holds both the fence and the lock on the labels, so that no other node maps or relabels the image meanwhile.
func (b backend) Swap(ctx context.Context, r backends.Rollback, s backends.Swap) error {
	i := b.imageOf(r.Volume)
	draft, err := b.draftOf(ctx, r.DraftKey)
	if err != nil {
		return err
	}
	return b.withPending(ctx, i.key, pending{RollingBack: true}, func() error {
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
		if err := i.makeSuccessor(leased, draft, s.Labels); err != nil {
			return err
		}
		if err := i.snapshotAndRemove(leased, r.Volume, s.Kept); err != nil {
			return err
		}
		host.Checkpoint("volume-withdrawn")
		if _, err = i.labelsAfterRollback(ctx); err == nil {
			err = cmp.Or(i.unlockLabels(ctx), i.dropFence(ctx))
		}
		if err != nil {
			return fmt.Errorf("the volume is rolled back, and what it held is %s; run `stowage gc` to free it: %w", s.Kept.Labels.Name, err)
		}
		return nil
	})
}

// makeSuccessor gives the draft its labels, and renames it to be the image's successor.
func (i image) makeSuccessor(ctx context.Context, draft image, labels backends.Labels) error {
	text, err := i.labelsText(ctx)
	if err != nil {
		return err
	}
	err = host.EditLabels(i.labelsLocation(), text, backends.Replace(labels), func(edited string) error {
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

// snapshotAndRemove keeps the image's data as the snapshot kept, and removes the image, which
// commits the rollback. Ceph holds the image in its trash for as long as that snapshot needs it.
func (i image) snapshotAndRemove(ctx context.Context, v backends.Volume, kept backends.Spec) error {
	if _, err := i.Lookup(ctx, kept.Key); !errors.Is(err, backends.ErrNotFound) {
		return cmp.Or(err, backends.ErrUnavailable.Errorf("another node has just made %s; try again", kept.Labels.Name))
	}
	if err := i.removeDraftSnapshots(ctx); err != nil {
		return err
	}
	// The copy is not flattened. That would outlast the lock, and the image will get no more snapshots anyway.
	if _, err := i.clone(ctx, backends.CloneSource{Volume: v, Hold: func(capture func() error) error { return capture() }}, kept, refuseAt); err != nil {
		return err
	}
	// Another node may have run a takeover meanwhile.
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

package rbd

import (
	"cmp"
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/driver/host"
)

// An image is made and labelled under a name that is this node's own, and then
// renamed. So it is never seen in part, and of two nodes only one succeeds.

// pending, in POOL/pending/KEY, says that this node may have left something of
// a volume in Ceph: a draft, a snapshot of the draft's parent, the fence, or the lock on the labels.
type pending struct {
	host.Versioned
	Parent string `json:"parent,omitempty"`

	// RollingBack says that the volume may have a successor.
	RollingBack bool `json:"rollingBack,omitempty"`
}

func (b backend) pendingDir() string { return filepath.Join(b.Dir, "pending") }

// pend clears what an earlier call left, and runs op. If op fails, it clears that too.
func (b backend) pend(ctx context.Context, key string, p pending, op func() error) error {
	if err := b.Sweep(ctx, key); err != nil {
		return err
	}
	if err := b.notePending(key, p); err != nil {
		return err
	}
	if err := op(); err != nil {
		_ = b.Sweep(ctx, key) // gc tries again
		return err
	}
	return os.Remove(filepath.Join(b.pendingDir(), key))
}

func (b backend) notePending(key string, p pending) error {
	if err := host.MakeDir(b.pendingDir()); err != nil {
		return err
	}
	return cmp.Or(host.WriteDocument(filepath.Join(b.pendingDir(), key), &p), host.Sync(b.pendingDir()))
}

func (b backend) draftOf(ctx context.Context, key string) (image, error) {
	id, err := b.nodeID(ctx)
	return b.image(key, draftPrefix+key+"."+id), err
}

const draftPrefix = "stowage-draft."

// add is the common part of Create and Clone. build makes the draft.
func (b backend) add(ctx context.Context, s backends.Spec, p pending, build func(draft image) error) (backends.Volume, error) {
	v, err := b.Lookup(ctx, s.Key)
	if errors.Is(err, backends.ErrNotFound) {
		if err = b.pend(ctx, s.Key, p, func() error { return b.publish(ctx, s.Key, build) }); err == nil {
			v, err = b.Lookup(ctx, s.Key)
		}
	}
	if err != nil {
		return v, err
	}
	return v, v.Satisfies(s)
}

func (b backend) publish(ctx context.Context, key string, build func(draft image) error) error {
	draft, err := b.draftOf(ctx, key)
	if err != nil {
		return err
	}
	if err := build(draft); err != nil {
		return err
	}
	host.Checkpoint("volume-drafted")
	if _, err = draft.rbd(ctx, "rename", draft.name, b.image(key, key).spec()); host.ExitStatus(err) == statusExists {
		return draft.remove(ctx) // another node was first
	}
	return err
}

func (b backend) Debris(context.Context) (keys []string, err error) {
	entries, err := host.ReadDir(b.pendingDir())
	for _, entry := range entries {
		if key := host.FinalName(entry.Name()); backends.IsKey(key) {
			keys = append(keys, key)
		}
	}
	states, statesErr := b.states.Debris()
	return append(keys, states...), errors.Join(err, statesErr)
}

func (b backend) Sweep(ctx context.Context, key string) error {
	if err := b.states.Sweep(key); err != nil {
		return err
	}
	var p pending
	path := filepath.Join(b.pendingDir(), key)
	if err := host.IgnoreMissing(os.Remove(filepath.Join(b.pendingDir(), host.DraftName(key)))); err != nil {
		return err
	}
	if err := host.ReadDocument(path, &p); err != nil {
		return host.IgnoreMissing(err)
	}
	if err := b.image(key, key).clear(ctx, p); errors.Is(err, errNoKey) {
		log.Printf("Ceph may keep a draft of image %s, or its fence: %v", key, err)
	} else if err != nil {
		return err
	}
	return os.Remove(path)
}

func (i image) clear(ctx context.Context, p pending) error {
	draft, err := i.draftOf(ctx, i.key)
	if err != nil {
		return err
	}
	if p.RollingBack {
		if err := i.settleRollback(ctx); err != nil {
			return err
		}
	}
	published, err := i.info(ctx)
	drafted, draftErr := draft.info(ctx)
	if err := cmp.Or(unlessMissing(err), unlessMissing(draftErr)); err != nil {
		return err
	}
	// A rename that was cut short leaves one image with both names.
	if draftErr == nil && drafted.ID != published.ID {
		if err := draft.remove(ctx); err != nil {
			return err
		}
	}
	if p.Parent != "" {
		if err := i.image(i.key, p.Parent).removeSnapshot(ctx, draft.name); err != nil {
			return err
		}
	}
	if h, isUs, err := i.holderOf(ctx, labelsLock); err != nil {
		return err
	} else if isUs && published.ID == "" {
		return i.removeFence(ctx) // taking the lock made its object again
	} else if isUs {
		if err := i.breakLock(ctx, labelsLock, h); err != nil {
			return err
		}
	}
	if _, open, err := i.states.Read(i.key); open || err != nil {
		return err
	}
	h, isUs, err := i.holder(ctx)
	switch {
	case !isUs:
		return err
	case published.ID == "":
		return i.removeFence(ctx)
	}
	return i.breakFence(ctx, h)
}

func unlessMissing(err error) error {
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}

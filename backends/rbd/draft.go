package rbd

import (
	"cmp"
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/driver/host"
)

// A new image is created and labelled as a draft, whose name has this node's ID, and is then
// renamed. So nobody sees an incomplete image, and if two nodes create one volume, only one succeeds.

// pending is the content of POOL/pending/KEY on the node. That file says that a call may have left
// something in Ceph: a draft, a snapshot of the draft's parent, the fence, or the lock on the labels.
type pending struct {
	host.Versioned
	Parent string `json:"parent,omitempty"`

	// RollingBack says that the volume may have a successor.
	RollingBack bool `json:"rollingBack,omitempty"`
}

func (b backend) pendingDir() string { return filepath.Join(b.Dir, "pending") }

// withPending keeps a pending file while op runs, so that a kill is cleaned up later.
// It first cleans up after any earlier call, and also after op if that fails.
func (b backend) withPending(ctx context.Context, key string, p pending, op func() error) error {
	if err := b.Sweep(ctx, key); err != nil {
		return err
	}
	if err := b.writePending(key, p); err != nil {
		return err
	}
	if err := op(); err != nil {
		_ = b.Sweep(ctx, key) // gc tries again
		return err
	}
	return os.Remove(filepath.Join(b.pendingDir(), key))
}

func (b backend) writePending(key string, p pending) error {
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
		if err = b.withPending(ctx, s.Key, p, func() error { return b.publish(ctx, s.Key, build) }); err == nil {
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
	if err := b.image(key, key).cleanUp(ctx, p); errors.Is(err, cephconn.ErrNoKey) {
		log.Printf("Ceph may keep a draft of image %s, or its fence: %v", key, err)
	} else if err != nil {
		return err
	}
	return os.Remove(path)
}

// cleanUp removes from Ceph whatever the call that wrote p has left there.
func (i image) cleanUp(ctx context.Context, p pending) error {
	draft, err := i.draftOf(ctx, i.key)
	if err != nil {
		return err
	}
	if p.RollingBack {
		if err := i.recoverRollback(ctx); err != nil {
			return err
		}
	}
	published, err := i.info(ctx)
	drafted, draftErr := draft.info(ctx)
	if err := cmp.Or(ignoreNotFound(err), ignoreNotFound(draftErr)); err != nil {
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
		return i.removeFence(ctx) // the image is gone, but taking the lock created the fence's object again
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

func ignoreNotFound(err error) error {
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}

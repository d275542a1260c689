package rbd

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"stowage/backends"
	"stowage/backends/internal/remote"
	"stowage/driver/host"
)

const (
	// labelsKey is the key, in an image's metadata, under which its labels are stored.
	labelsKey = "stowage"

	// labelsLock is a second lock on the fence's object, which is held while the labels change.
	// It expires after labelsLease, in case its node dies. A change gives up after half of that time.
	labelsLock  = "stowage.labels"
	labelsLease = time.Minute
)

func (i image) metadata(ctx context.Context) (map[string]string, error) {
	return decodeJSON[map[string]string](i.rbd(ctx, "image-meta", "list", "--format=json", i.name))
}

var errUnlabelled = backends.ErrConflict.Errorf("it has none of Stowage's labels, and is left alone")

func (i image) labelsText(ctx context.Context) (string, error) {
	metadata, err := i.metadata(ctx)
	text, ok := metadata[labelsKey]
	if err == nil && !ok {
		err = fmt.Errorf("the image %s exists, but %w", i.name, errUnlabelled)
	}
	return text, err
}

func (i image) labelsLocation() string { return "the metadata of image " + i.name }

func (i image) labels(ctx context.Context) (backends.Labels, error) {
	text, err := i.labelsText(ctx)
	if err != nil {
		return backends.Labels{}, err
	}
	return host.DecodeLabels(i.labelsLocation(), text)
}

func (i image) storeLabels(ctx context.Context, text string) error {
	_, err := i.rbd(ctx, "image-meta", "set", i.name, labelsKey, text)
	return err
}

// setLabels takes no lock. It is only for a draft, which no other node uses.
func (i image) setLabels(ctx context.Context, l backends.Labels) error {
	text, err := host.EncodeLabels(l)
	if err != nil {
		return err
	}
	return i.storeLabels(ctx, text)
}

func (b backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels keeps a pending file while it has the lock. If it is killed,
// this node's next call or gc finds the file, and releases the lock.
func (b backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	i := b.image(key, key)
	return b.withPending(ctx, key, pending{}, func() error {
		if err := i.lockLabels(ctx); err != nil {
			return err
		}
		leased, cancel := context.WithTimeout(ctx, labelsLease/2)
		defer cancel()
		text, err := i.labelsText(leased)
		if err == nil {
			host.Checkpoint("labels-read")
			err = host.EditLabels(i.labelsLocation(), text, change, func(text string) error { return i.storeLabels(leased, text) })
		}
		if err != nil {
			return err
		}
		return i.unlockLabels(ctx)
	})
}

func (i image) lockLabels(ctx context.Context) error {
	cookie, err := i.cookie(ctx)
	if err != nil {
		return err
	}
	var lockErr error
	err = remote.Until(ctx, func() (bool, error) {
		_, lockErr = i.rados(ctx, "lock", "get", i.fenceObject(), labelsLock, "--lock-cookie", cookie, "--lock-duration", strconv.Itoa(int(labelsLease.Seconds())))
		if isLocked(lockErr) {
			return false, i.unlockLabels(ctx) // the holder may be a tool that outlived a killed call on this node
		}
		return true, lockErr
	})
	if err != nil && isLocked(lockErr) {
		return errors.Join(backends.ErrUnavailable.Errorf("another node is changing the labels of image %s; try again", i.name), err)
	}
	return err
}

// unlockLabels releases the lock if this node holds it.
func (i image) unlockLabels(ctx context.Context) error {
	h, isUs, err := i.holderOf(ctx, labelsLock)
	if !isUs {
		return err
	}
	return i.breakLock(ctx, labelsLock, h)
}

// Package rbd stores each volume as a Ceph RBD image, through Ceph's own tools.
//
// Four terms recur in it:
//
//   - The fence is a lock in Ceph that lets only one node map an image.
//   - A draft is a new image under a temporary name, until it is complete.
//   - A successor is the image that a rollback is about to put in a volume's place.
//   - A pending file on the node records that a call may have left something in Ceph.
package rbd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

const parallelLookups = 8

var (
	_ backends.Backend        = backend{}
	_ backends.LabelUpdater   = backend{}
	_ backends.Identifier     = backend{}
	_ backends.Grower         = backend{}
	_ backends.Attacher       = backend{}
	_ backends.PreProvisioned = backend{}
	_ backends.Fencer         = backend{}
	_ backends.Cleaner        = backend{}
	_ backends.Cloner         = backend{}
	_ backends.Reverter       = backend{}
	_ backends.NodeChecker    = backend{}
)

type backend struct {
	backends.Config
	states nodestate.Store
}

type imageInfo struct {
	ID   string `json:"id"`
	Size int64  `json:"size"`

	// Snapshots counts those in Ceph's trash too.
	Snapshots int `json:"snapshot_count"`

	Mirroring struct {
		State   string `json:"state"`
		Primary bool   `json:"primary"`
	} `json:"mirroring"`
}

func (i image) info(ctx context.Context) (imageInfo, error) {
	return decodeJSON[imageInfo](i.rbd(ctx, "info", "--format=json", i.name))
}

func (b backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	i := b.image(key, key)
	labels, err := i.labelsAfterRollback(ctx)
	if err != nil {
		return backends.Volume{}, err
	}
	info, err := i.info(ctx)
	return backends.Volume{Key: key, Size: info.Size, Labels: labels}, err
}

func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	if _, err := imageName(existing); err != nil {
		return backends.Volume{}, backends.ErrInvalid.Errorf("existing is an image in the Ceph pool %q: %w", b.Settings["pool"], err)
	}
	info, err := b.image(key, existing).info(ctx)
	return backends.Volume{Key: key, Size: info.Size, Existing: existing}, err
}

func (b backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	return b.add(ctx, s, pending{}, func(draft image) error {
		labels, features := s.Labels, cmp.Or(s.Options["imageFeatures"], defaultFeatures)
		if b.mapsInKernel() && strings.Contains(features, "journaling") {
			return backends.ErrInvalid.Errorf("the kernel cannot map an image with the feature journaling; remove it from imageFeatures and mirror by snapshots, or set mapper to nbd in pool.yaml")
		}
		fsType, size, err := s.Filesystem(backends.MiB)
		if err != nil {
			return err
		}
		labels.FSType, labels.Setup, labels.FSID = fsType, backends.Blank, host.NewFilesystemID()
		if labels.IsBlock() {
			labels.Setup = backends.Ready
		}
		if _, err := draft.rbd(ctx, "create", sizeFlag(size), "--image-feature="+features, draft.name); err != nil {
			return err
		}
		return draft.setLabels(ctx, labels)
	})
}

func sizeFlag(size int64) string { return "--size=" + strconv.FormatInt(size/backends.MiB, 10) + "M" }

func (b backend) List(ctx context.Context) ([]backends.Volume, error) {
	names, err := decodeJSON[[]string](b.image("", "").rbd(ctx, "list", "--format=json"))
	if err != nil {
		return nil, err
	}
	for n, name := range names {
		names[n] = strings.TrimPrefix(name, successorPrefix)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	found, errs := make([]backends.Volume, len(names)), make([]error, len(names))
	var lookups errgroup.Group
	lookups.SetLimit(parallelLookups)
	for n, name := range names {
		if backends.IsKey(name) {
			lookups.Go(func() error {
				var err error
				if found[n], err = b.Lookup(ctx, name); ignoreNotFound(err) != nil && !errors.Is(err, errUnlabelled) {
					errs[n] = backends.VolumeError{Key: name, Err: err}
				}
				return nil
			})
		}
	}
	_ = lookups.Wait()
	var ours []backends.Volume
	for _, v := range found {
		if v.Key == backends.Key(b.Pool, v.Labels.Name) {
			ours = append(ours, v)
		}
	}
	return ours, errors.Join(errs...)
}

// Delete takes the fence first. That shows that no other node has the image
// mapped, and keeps any from mapping it during the removal.
func (b backend) Delete(ctx context.Context, key string) error {
	if _, open, err := b.states.Read(key); open || err != nil {
		return errors.Join(err, backends.ErrInUse.Errorf("image %s is open on this node; unmount or detach it first", key))
	}
	i := b.image(key, key)
	if _, err := i.labelsAfterRollback(ctx); errors.Is(err, backends.ErrNotFound) {
		return b.Sweep(ctx, key)
	} else if err != nil {
		return err
	}
	return b.withPending(ctx, key, pending{}, func() error {
		if _, err := i.takeFence(ctx); err != nil {
			return err
		}
		host.Checkpoint("fenced")
		if err := cmp.Or(i.dropSuccessor(ctx), ignoreNotFound(i.removeDraftSnapshots(ctx))); err != nil {
			return err
		}
		err := i.remove(ctx)
		if errors.Is(err, backends.ErrInUse) && i.waitForDeadClients(ctx) {
			err = i.remove(ctx)
		}
		if err != nil {
			return err
		}
		host.Checkpoint("volume-withdrawn")
		return i.removeFence(ctx)
	})
}

// remove deletes the image. If it still has clones, Ceph moves it to the trash
// instead, and deletes it together with the last of them.
func (i image) remove(ctx context.Context) error {
	_, err := i.rbd(ctx, "remove", "--no-progress", "--rbd-move-parent-to-trash-on-remove=true", i.name)
	if status := host.ExitStatus(err); status == statusBusy || status == statusNotEmpty {
		return backends.ErrInUse.Errorf("image %s has snapshots or another client: %w", i.name, err)
	}
	return ignoreNotFound(err)
}

func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	i, grown := b.imageOf(v), v
	if size > v.Size {
		grown.Size = backends.RoundUp(size, backends.MiB)
	}
	state, open, err := b.states.Read(v.Key)
	if err != nil {
		return v, err
	}
	resize := i.resize
	if open {
		resize = i.mapper(state).resize
	}
	if err := resize(ctx, grown.Size); err != nil {
		return v, err
	}
	return grown, nil
}

// resize enlarges the image. It checks the size first, because rbd fails if
// it is given the present size or a smaller one.
func (i image) resize(ctx context.Context, size int64) error {
	if info, err := i.info(ctx); info.Size >= size || err != nil {
		return err
	}
	_, err := i.rbd(ctx, "resize", "--no-progress", sizeFlag(size), i.name)
	return err
}

// decodeJSON parses a tool's output. The tools print nothing at all for an empty result.
func decodeJSON[Result any](output []byte, err error) (result Result, _ error) {
	if err != nil || len(strings.TrimSpace(string(output))) == 0 {
		return result, err
	}
	if err := json.Unmarshal(output, &result); err != nil {
		return result, fmt.Errorf("reading the answer of Ceph's tool: %w", err)
	}
	return result, nil
}

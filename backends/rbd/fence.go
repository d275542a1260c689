package rbd

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// The fence is a RADOS lock on an object of its own. A lock on the image itself would block
// writes to an image that has the feature exclusive-lock. Nor can that feature serve as the
// fence, since a client hands its exclusive lock to any other that asks.
const lockName = "stowage"

func (i image) fenceObject() string { return "stowage_fence." + i.name }

// holder is whoever has the fence. Its cookie is HOSTNAME/NODE-ID/KEY.
type holder struct {
	Client string `json:"name"`
	Cookie string `json:"cookie"`
}

func (h holder) node() string {
	hostname, _, _ := strings.Cut(h.Cookie, "/")
	return hostname
}

// cookie identifies this node and volume in a lock, and is the same after a reboot.
// The node's random ID tells apart nodes that share a hostname.
func (i image) cookie(ctx context.Context) (string, error) {
	hostname, err := os.Hostname()
	if err != nil {
		return "", err
	}
	id, err := i.nodeID(ctx)
	return hostname + "/" + id + "/" + i.key, err
}

func (b backend) nodeID(ctx context.Context) (string, error) {
	path := filepath.Join(b.Dir, "node-id")
	id, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		id, err = createOnce(ctx, path, []byte(rand.Text()))
	}
	return strings.TrimSpace(string(id)), err
}

// createOnce writes the file unless another call has done so first, and returns what it then holds.
func createOnce(ctx context.Context, path string, content []byte) ([]byte, error) {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock, err := host.LockDir(ctx, dir)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if first, err := os.ReadFile(path); !errors.Is(err, fs.ErrNotExist) {
		return first, err
	}
	return content, errors.Join(host.ReplaceFile(path, content, 0o600), host.Sync(dir))
}

// isAbsent reports whether a tool failed because an object, an attribute or a lock does not exist.
func isAbsent(err error) bool {
	return host.ExitStatus(err) > 0 && !errors.As(err, new(backends.Failure)) &&
		(strings.Contains(err.Error(), "No such file or directory") || strings.Contains(err.Error(), "No data available"))
}

// isLocked reports whether taking a lock failed because it is held already, by any node.
func isLocked(err error) bool {
	return host.ExitStatus(err) > 0 && (strings.Contains(err.Error(), "Device or resource busy") || strings.Contains(err.Error(), "File exists"))
}

// locker returns the holder of a lock, or an empty one if the lock is free.
func (i image) locker(ctx context.Context, object, lock string) (h holder, err error) {
	info, err := decodeJSON[struct{ Lockers []holder }](i.rados(ctx, "lock", "info", object, lock, "--format=json"))
	if len(info.Lockers) > 0 {
		h = info.Lockers[0]
	}
	if isAbsent(err) {
		err = nil
	}
	return h, err
}

func (i image) holderOf(ctx context.Context, lock string) (h holder, isUs bool, err error) {
	cookie, err := i.cookie(ctx)
	if err != nil {
		return h, false, err
	}
	h, err = i.locker(ctx, i.fenceObject(), lock)
	return h, h.Cookie == cookie, err
}

// holder returns who has the fence.
func (i image) holder(ctx context.Context) (h holder, isUs bool, err error) {
	return i.holderOf(ctx, lockName)
}

// heldBy returns the error that tells the user which node has the volume, and how to take it over.
func (i image) heldBy(ctx context.Context, h holder) error {
	name := i.name
	if i.name != i.key {
		name = "existing:" + i.name
	} else if labels, err := i.labels(ctx); err == nil {
		name = labels.Name
	}
	return backends.ErrInUse.Errorf("node %s has the volume; stop its pod there or, if that node is dead, run `stowage --pool %s takeover %s`", h.node(), i.Pool, name)
}

// takeFence succeeds if this node has the fence already. acquired is then false.
func (i image) takeFence(ctx context.Context) (acquired bool, err error) {
	cookie, err := i.cookie(ctx)
	if err != nil {
		return false, err
	}
	_, err = i.rados(ctx, "lock", "get", i.fenceObject(), lockName, "--lock-cookie", cookie)
	if err == nil || errors.As(err, new(backends.Failure)) {
		return err == nil, err
	}
	switch h, isUs, infoErr := i.holder(ctx); {
	case isUs || infoErr != nil:
		return false, infoErr
	case h.Cookie != "":
		return false, i.heldBy(ctx, h)
	}
	return false, backends.ErrUnavailable.Errorf("the volume changed hands just now; try again: %w", err)
}

// dropFence releases the fence, unless another node has taken it over.
func (i image) dropFence(ctx context.Context) error {
	h, isUs, err := i.holder(ctx)
	if !isUs {
		return err
	}
	return i.breakFence(ctx, h)
}

func (i image) breakFence(ctx context.Context, h holder) error { return i.breakLock(ctx, lockName, h) }

func (i image) breakLock(ctx context.Context, lock string, h holder) error {
	_, err := i.rados(ctx, "lock", "break", i.fenceObject(), lock, h.Client, "--lock-cookie", h.Cookie)
	if isAbsent(err) {
		return nil
	}
	return err
}

func (i image) removeFence(ctx context.Context) error {
	if _, err := i.rados(ctx, "rm", i.fenceObject()); !isAbsent(err) {
		return err
	}
	return nil
}

package sharedfs

import (
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/driver/host"
)

// A server cannot tell which directories its clients use. So a node puts a
// marker in volumes/KEY/nodes/ while it has the volume open, and Delete heeds those.

const nodesDir = "nodes"

// marker tells apart even nodes that share a hostname, unless they share the pool's root too.
func (b Backend) marker() string {
	hostname, _ := os.Hostname() // Linux always has one
	return backends.Key(b.config.Dir+hostname, hostname)
}

// mark fails only if the volume has gone. A share that is full or read-only still serves its data.
func (s Store) mark(ctx context.Context, key, marker string) error {
	var readErr error
	err := s.Locked(ctx, key, func() error {
		if _, readErr = s.Read(key); readErr != nil {
			return nil //nolint:nilerr // it is returned below
		}
		if err := host.MakeDir(s.Path(key, nodesDir)); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(s.Path(key, nodesDir), marker), nil, 0o600)
	})
	if err != nil {
		log.Printf("other nodes are not told that %s is in use here: %v", key, err)
	}
	return errors.Join(readErr, ctx.Err())
}

// CheckUnused returns ErrInUse if another node has the volume open, or anything on this
// one has it mounted. It is for a caller that is inside Changing.
func (b Backend) CheckUnused(s Store, key string) error {
	markers, err := host.ReadDir(s.Path(key, nodesDir))
	for _, marker := range markers {
		if marker.Name() != b.marker() {
			return backends.ErrInUse.Errorf("another node has the volume; stop its pods there and run `stowage gc` or, if that node is gone for good, remove %s from %s",
				filepath.Join(b.storeAt("", s.home).Path(key, nodesDir), marker.Name()), s.home.Title)
		}
	}
	return errors.Join(err, checkUnmountedHere(key))
}

// checkUnmountedHere goes by the key alone, since each kind of client shows another part of the path to it.
func checkUnmountedHere(key string) error { return host.CheckShareUnmounted("/" + key) }

// unmark leaves the marker while a container here still has the volume. It prefers
// the client that the volume had, since a new one may need a secret that this call lacks.
func (b Backend) unmark(ctx context.Context, key string, d departure) error {
	home := Place{Export: Export{Name: d.client, Title: "the share"}, Dir: d.homeDir}
	if err := checkUnmountedHere(key); err != nil {
		return err
	}
	remove := func(s Store) error {
		return host.IgnoreMissing(os.Remove(filepath.Join(s.Path(key, nodesDir), d.marker)))
	}
	if _, hasOtherClient := b.fs.(DataLocator); d.client != "" && !hasOtherClient {
		root, err := b.openSharedClient(ctx, home.Export)
		if err != nil {
			return err
		}
		if root != nil {
			defer root.Close()
			return b.inStore(ctx, pathOf(root), home, key, remove)
		}
	}
	return b.Reading(ctx, key, remove)
}

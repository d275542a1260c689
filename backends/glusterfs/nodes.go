package glusterfs

import (
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

// GlusterFS cannot tell which directories its clients use. So a node puts a
// marker in volumes/KEY/nodes/ while it has the volume open, and Delete heeds those.
// A node that could not remove its marker has the file POOL/leaving/KEY, for gc.

const (
	nodesDir = "nodes"

	// leavingTime is how long a pod's stop waits for the servers.
	leavingTime = 3 * time.Second
)

// marker tells apart even nodes that share a hostname, unless they share the pool's root too.
func (b backend) marker() string {
	hostname, _ := os.Hostname() // Linux always has one
	return backends.Key(b.Dir+hostname, hostname)
}

func (b backend) leavingDir() string { return filepath.Join(b.Dir, "leaving") }

// mark fails only if the volume has gone. A share that is full or read-only still serves its data.
func (s store) mark(ctx context.Context, key, marker string) error {
	unlock, err := s.lock(ctx, key)
	if err == nil {
		defer unlock()
		if _, err := s.Read(key); err != nil {
			return err
		}
		if err = host.MakeDir(s.Path(key, nodesDir)); err == nil {
			err = os.WriteFile(filepath.Join(s.Path(key, nodesDir), marker), nil, 0o600)
		}
	}
	if err != nil {
		log.Printf("other nodes are not told that %s is in use here: %v", key, err)
	}
	return ctx.Err()
}

// checkUnused passes over this node's own marker, since it can see for itself.
func (b backend) checkUnused(s store, key string) error {
	markers, err := host.ReadDir(s.Path(key, nodesDir))
	for _, marker := range markers {
		if marker.Name() != b.marker() {
			return backends.ErrInUse.Errorf("another node has the volume; stop its pods there and run `stowage gc` or, if that node is gone for good, remove %s from the GlusterFS volume %s",
				filepath.Join(b.storeAt("").Path(key, nodesDir), marker.Name()), b.Settings["volume"])
		}
	}
	return errors.Join(err, b.checkUnmountedHere(key))
}

func (b backend) checkUnmountedHere(key string) error {
	return host.CheckShareUnmounted(b.storeAt("/").Path(key, ""))
}

// unmark leaves the marker while a container here still has the volume.
func (b backend) unmark(ctx context.Context, key, marker string) error {
	if err := b.checkUnmountedHere(key); err != nil {
		return err
	}
	return b.reading(ctx, func(s store) error {
		return host.IgnoreMissing(os.Remove(filepath.Join(s.Path(key, nodesDir), marker)))
	})
}

// leave is unmark for Close, which must succeed though the client or the servers are dead.
func (b backend) leave(ctx context.Context, key, marker string) {
	brief, cancel := context.WithTimeout(ctx, leavingTime)
	defer cancel()
	err := host.Within(brief, func() error { return b.unmark(brief, key, marker) })
	if err == nil {
		return
	}
	log.Printf("left for gc: other nodes are still told that %s is in use here: %v", key, err)
	if host.MakeDir(b.leavingDir()) == nil {
		_ = os.WriteFile(filepath.Join(b.leavingDir(), key), []byte(marker), 0o600) // failing that, Delete names the marker
	}
}

// finishLeaving does what leave could not, unless the volume has been opened again.
func (b backend) finishLeaving(ctx context.Context, key string) error {
	note := filepath.Join(b.leavingDir(), key)
	marker, err := os.ReadFile(note)
	if err != nil {
		return host.IgnoreMissing(err)
	}
	_, open, err := b.states.Read(key)
	if err == nil && !open && backends.IsKey(string(marker)) {
		err = b.unmark(ctx, key, string(marker))
	}
	if err != nil {
		return err
	}
	return os.Remove(note)
}

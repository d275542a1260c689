package sharedfs

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

// A pod must be able to stop while the server is away. What Close cannot do then
// it leaves to gc, by a note at POOL/leaving/KEY on the node. That is to remove the
// node's marker, and to unmount a kernel client that may still have writes to deliver.

// leavingTime is how long a pod's stop waits for each sign of life from the server.
const leavingTime = 3 * time.Second

// departure is what a note holds, a line for each field.
type departure struct{ marker, client, homeDir string }

func (b Backend) leavingDir() string { return filepath.Join(b.config.Dir, "leaving") }

// Close implements [backends.Backend]. It succeeds though the server or the client is dead.
func (b Backend) Close(ctx context.Context, key string) error {
	state, _, err := b.states.Read(key)
	if err != nil {
		return err
	}
	d := departure{marker: state.ID, client: state.Name, homeDir: state.Via}
	if d.marker != "" {
		if err := briefly(ctx, func(ctx context.Context) error { return b.unmark(ctx, key, d) }); err != nil {
			b.leaveForGC(key, d, fmt.Errorf("other nodes are still told that %s is in use here: %w", key, err))
		}
	}
	if b.traits.FUSE {
		return b.closeFUSE(ctx, key)
	}
	return b.closeKernel(ctx, key, d)
}

func (b Backend) closeFUSE(ctx context.Context, key string) error {
	lock, err := b.lockClients(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	names, err := b.idleClients(key)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := b.unmountClient(ctx, name); err != nil {
			return err
		}
	}
	return b.states.Remove(key)
}

// closeKernel forgets the volume first, so that of two that close at once, one finds their client idle.
func (b Backend) closeKernel(ctx context.Context, key string, d departure) error {
	forgetErr := b.states.Remove(key)
	if err := b.retireKernelClients(ctx, key); err != nil {
		b.leaveForGC(key, d, err)
	}
	return forgetErr
}

func briefly(ctx context.Context, op func(context.Context) error) error {
	brief, cancel := context.WithTimeout(ctx, leavingTime)
	defer cancel()
	return host.Within(brief, func() error { return op(brief) })
}

func (b Backend) leaveForGC(key string, d departure, why error) {
	log.Printf("left for gc: %v", why)
	note := d.marker // all that a FUSE client needs, since it is unmounted in any case
	if !b.traits.FUSE {
		note = strings.Join([]string{d.marker, d.client, d.homeDir}, "\n")
	}
	if host.MakeDir(b.leavingDir()) == nil {
		_ = os.WriteFile(filepath.Join(b.leavingDir(), key), []byte(note), 0o600) // failing that, Delete names the marker
	}
}

// finishLeaving does what Close could not, unless the volume has been opened again.
func (b Backend) finishLeaving(ctx context.Context, key string) error {
	path := filepath.Join(b.leavingDir(), key)
	note, err := os.ReadFile(path)
	if err != nil {
		return host.IgnoreMissing(err)
	}
	lines := strings.Split(string(note)+"\n\n", "\n")
	d := departure{marker: lines[0], client: lines[1], homeDir: lines[2]}
	_, open, err := b.states.Read(key)
	if err == nil && !open && backends.IsKey(d.marker) {
		err = b.unmark(ctx, key, d)
	}
	if err == nil && !b.traits.FUSE {
		err = b.retireKernelClients(ctx, "")
	}
	if err != nil {
		return err
	}
	return os.Remove(path)
}

// idleClients returns the shared clients that no volume uses, other than the one that is closing.
func (b Backend) idleClients(closing string) (names []string, err error) {
	entries, err := host.ReadDir(b.clientsDir())
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), startingPrefix) {
			names = append(names, entry.Name())
		}
	}
	keys, keysErr := b.states.Keys()
	for _, key := range keys {
		if state, _, _ := b.states.Read(key); key != closing {
			names = slices.DeleteFunc(names, func(name string) bool { return name == state.Name })
		}
	}
	return names, errors.Join(err, keysErr)
}

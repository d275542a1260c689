//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"errors"
	"log"
	"os"
	"slices"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

// Open has the server mount the volume once, in the pool's directory. Pods get bind mounts
// of that. Those also enforce read-only access, because the server ignores a request for it.
func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	source := backends.Source{Dir: b.states.MountDir(v.Key)}
	found, err := b.inspect(ctx, v.Key, cmp.Or(v.Existing, v.Key))
	if err != nil {
		return source, err
	}
	if err := b.states.Write(v.Key, nodestate.State{Name: found.Locator.Name, ID: found.ID}); err != nil {
		return source, err
	}
	if mounted, err := host.IsMountPoint(source.Dir); mounted || err != nil {
		return source, err
	}
	hostname, err := os.Hostname()
	if err != nil {
		return source, err
	}
	options := map[string]string{"context": source.Dir, "host": hostname}
	if err := b.update(ctx, v.Key, found.ID, update{Action: action{Attach: actionOn}, Options: options}); err != nil {
		if errors.Is(err, backends.ErrInUse) {
			err = errors.Join(err, b.states.Remove(v.Key)) // it is not ours to detach
		}
		return source, err
	}
	host.Checkpoint("attached")
	if err := b.update(ctx, v.Key, found.ID, update{Action: action{Mount: actionOn, MountPath: source.Dir}}); err != nil {
		return source, err
	}
	// If the mount is not visible here, the pod would write to the node's own disk.
	if mounted, err := host.IsMountPoint(source.Dir); !mounted {
		return source, errors.Join(err, backends.ErrUnavailable.Errorf(
			"the server says that it mounted %s, but nothing is there; the endpoint must be this node's server, and it must share that path with the node", source.Dir))
	}
	return source, nil
}

func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.states.Read(key)
	if err != nil {
		return err
	}
	dir := b.states.MountDir(key)
	if open {
		err := b.release(ctx, key, state.ID, dir)
		// A token from a secretRef is lost at a reboot. The pod must be able to stop without it.
		token, tokenErr := b.states.Credential(key)
		if mounted, _ := host.IsMountPoint(dir); errors.Is(err, backends.ErrDenied) && token == nil && tokenErr == nil && !mounted {
			log.Printf("volume %s may stay attached to this node: %v", state.Name, err)
		} else if err != nil {
			return err
		}
	}
	// The server makes the directory of a shared volume immutable.
	return errors.Join(host.IgnoreMissing(host.MakeMutable(dir)), b.states.Remove(key))
}

func (b backend) release(ctx context.Context, key, id, dir string) error {
	found, err := b.inspect(ctx, key, id)
	if errors.Is(err, backends.ErrNotFound) {
		return host.Unmount(dir)
	}
	if err != nil {
		return err
	}
	// The server refuses a repeated unmount, and after a crash it may disagree with the kernel. So both are asked.
	mounted, err := host.IsMountPoint(dir)
	if err != nil {
		return err
	}
	if slices.Contains(found.AttachPath, dir) {
		err := b.update(ctx, key, id, update{Action: action{Mount: actionOff, MountPath: dir}})
		if err != nil && (mounted || errors.As(err, new(backends.Failure))) {
			return err
		}
	}
	if err := host.Unmount(dir); err != nil {
		return err
	}
	if err := b.update(ctx, key, id, update{Action: action{Attach: actionOff}}); !errors.Is(err, backends.ErrInUse) {
		return err
	}
	return nil // another node has it by now, or still shares it
}

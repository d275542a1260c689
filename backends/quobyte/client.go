//go:build !lite

package quobyte

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/remote"
	"stowage/driver/host"
)

// clientDir returns the mount point of the one Quobyte client that all of a pool's pods on this node share. The client
// shows each volume as a directory: under its UUID, under its name, and as USER#GROUP@NAME, which maps all access to
// that user.
//
// Only Open starts the client. If the provisioner started it, it would die with the provisioner's container.

func (b backend) clientDir() string { return filepath.Join(b.Dir, "clients", "all") }

func (b backend) lockClient(ctx context.Context) (*os.File, error) {
	dir := filepath.Dir(b.clientDir())
	if err := host.MakeDir(dir); err != nil {
		return nil, err
	}
	return host.LockDir(ctx, dir)
}

// hasClient reports whether the client is mounted and alive. A dead client leaves its mount behind, and every operation
// on that fails.
func (b backend) hasClient() bool {
	mounted, _ := host.IsMountPoint(b.clientDir())
	if !mounted {
		return false
	}
	_, _, err := host.FilesystemSpace(b.clientDir())
	return err == nil
}

func (b backend) startClient(ctx context.Context) error {
	lock, err := b.lockClient(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	if b.hasClient() {
		return nil
	}
	if err := errors.Join(host.Disconnect(b.clientDir()), host.MakeDir(b.clientDir())); err != nil {
		return err
	}
	client := host.Command{Name: "mount.quobyte", Args: []string{"-f", "-o", "allow-usermapping-in-volumename", b.Settings["registry"] + "/", b.clientDir()}}
	err = client.ServeLastingly(ctx, func() (bool, error) { return b.hasClient(), nil })
	if err == nil || errors.As(err, new(backends.Failure)) {
		return err
	}
	return backends.ErrUnavailable.Errorf("cannot mount Quobyte from %s (%w); check the pool's registry, and see the client's log", b.Settings["registry"], err)
}

// volumeDir returns a volume's directory in the running client's mount. It does not follow a symlink.
func (b backend) volumeDir(name string) (string, error) {
	dir := filepath.Join(b.clientDir(), name)
	err := host.CheckDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		err = backends.ErrNotFound.Errorf("the Quobyte client of %s shows no volume %s; check the pool's registry, and that this node may reach the volume's tenant", b.Settings["registry"], backends.Quote(name))
	}
	return dir, err
}

// Borrow accepts any name under which the client shows a volume, so it does not need the API. If no client is running,
// it leaves Open to find out whether the volume exists.
func (b backend) Borrow(_ context.Context, key, existing string) (backends.Volume, error) {
	v := backends.Volume{Key: key, Existing: existing}
	if existing == "" || existing[0] == '.' || strings.ContainsAny(existing, "/\x00") {
		return v, backends.ErrInvalid.Errorf("existing must be a Quobyte volume, or USER#GROUP@VOLUME, not %s", backends.Quote(existing))
	}
	if !b.hasClient() {
		return v, nil
	}
	// This runs without the client's lock, so the client may be stopping. A missing directory is therefore not an error
	// here.
	if dir, err := b.volumeDir(existing); err == nil {
		space, _, _ := host.FilesystemSpace(dir)
		v.Size = space.Total
	}
	return v, nil
}

func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	name := v.Existing
	if name == "" {
		_, s, err := b.find(ctx, v.Key)
		if err != nil {
			return backends.Source{}, err
		}
		if name = s.uuid; !remote.IsUUID(name) {
			return backends.Source{}, backends.ErrUnavailable.Errorf("Quobyte gives the volume the UUID %s, which is not one; check the pool's apiServer", backends.Quote(name))
		}
	}
	if err := b.states.Write(v.Key, nodestate.State{Name: name}); err != nil {
		return backends.Source{}, err
	}
	if err := b.startClient(ctx); err != nil {
		return backends.Source{}, err
	}
	dir, err := b.volumeDir(name)
	return backends.Source{Dir: dir}, err
}

// Close forgets the volume, and unmounts the client after the last one. It contacts neither the servers nor the client,
// since either may be dead. The client exits once none of its mounts remain.
func (b backend) Close(ctx context.Context, key string) error {
	if _, open, err := b.states.Read(key); err != nil {
		return err
	} else if !open {
		return b.states.Remove(key)
	}
	lock, err := b.lockClient(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	keys, err := b.states.Keys()
	if err != nil {
		return err
	}
	if slices.Equal(keys, []string{key}) {
		if err := host.RemoveMountPoint(b.clientDir()); err != nil {
			return err
		}
	}
	return b.states.Remove(key)
}

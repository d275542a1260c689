// Package glusterfs stores each volume as a directory, under a quota, in one
// GlusterFS volume. To keep the two apart, that is called the share here. It
// holds what [sharedfs] describes, and:
//
//	POOL/gids/GID   a link to the key of the volume that has this group
package glusterfs

import (
	"context"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

const name = "glusterfs"

var (
	_ backends.QuotaEnforcer = backend{}
	_ backends.NodeChecker   = backend{}
	_ sharedfs.Limiter       = filesystem{}
	_ sharedfs.Preparer      = filesystem{}
	_ sharedfs.Remover       = filesystem{}
)

type backend struct {
	sharedfs.Backend
	fs filesystem
}

type filesystem struct{ backends.Config }

func newBackend(c backends.Config) (backends.Backend, error) {
	fs := filesystem{c}
	traits := sharedfs.Traits{Backend: name, FUSE: true, PrivateChanges: true} // only a private client may set quotas
	return backend{sharedfs.New(c, nodestate.New(c, "", ""), fs, traits), fs}, nil
}

func (b backend) Create(ctx context.Context, spec backends.Spec) (backends.Volume, error) {
	if _, err := gidRangeOf(spec.Options); err != nil {
		return backends.Volume{}, err
	}
	return b.Backend.Create(ctx, spec)
}

func (filesystem) Prepare(s sharedfs.Store, draft string, spec backends.Spec, e *catalog.Entry) error {
	gids, err := gidRangeOf(spec.Options)
	if err != nil {
		return err
	}
	if e.GID, err = takeGID(s, draft, spec.Key, gids); err != nil {
		return err
	}
	host.Checkpoint("gid-taken")
	return os.Chown(filepath.Join(draft, sharedfs.DataDir), 0, e.GID)
}

func (filesystem) RemoveDebris(ctx context.Context, s sharedfs.Store, dir string) error {
	if err := releaseGID(s, dir); err != nil {
		return err
	}
	return catalog.RemoveTree(ctx, dir)
}

// Package sharedfs is a backend whose volumes are directories of a filesystem
// that many nodes mount at once. A [Filesystem] says how to mount it, and this
// package does the rest. The filesystem is called the share here, and holds:
//
//	POOL/volumes/...          a catalogue, with each volume's files in data/
//	POOL/volumes/KEY/nodes/   a marker for each node that has the volume open
//	POOL/id                   the pool's identity
//	POOL/lock                 locked, one byte for each volume, by nodes that change one
//
// A client is one mount of the share on a node, by the kernel or by a FUSE program.
package sharedfs

import (
	"context"
	"errors"
	"os"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/nodestate"
)

// DataDir is where, in a volume's directory, its files are.
const DataDir = "data"

// Filesystem is what each backend supplies. Close, which gets no secrets,
// succeeds without it.
type Filesystem interface {
	// Home returns the directory in which the pool has its own. It must exist.
	// The key is that of the volume that the call is about, if there is one.
	Home(key string) (Place, error)

	// Locate checks the name of existing storage, and returns one or more ways to
	// reach it. They are tried in order, until a client can be mounted.
	Locate(key, existing string) ([]Place, error)

	// Mount starts a client, and returns once it is mounted or ctx has ended.
	// Its error is shown to the user, and is ErrUnavailable unless it has another kind.
	Mount(ctx context.Context, c Client) error
}

// ErrNoHome is what Home's error wraps if the pool serves only existing storage. Such a pool lists as empty.
var ErrNoHome = errors.New("it serves only PVs with the option existing")

// Limiter is a Filesystem with quotas.
type Limiter interface {
	// Limit holds a volume's data directory to a size.
	Limit(dir string, size int64) error
}

// Preparer is a Filesystem that has more to do for a new volume.
type Preparer interface {
	// Prepare is called before Limit. The draft, which becomes the volume's directory, has an empty DataDir.
	Prepare(s Store, draft string, spec backends.Spec, e *catalog.Entry) error
}

// Remover is a Filesystem on which [catalog.RemoveTree] is not enough to remove a volume.
type Remover interface {
	// RemoveDebris removes the directory of a deleted volume, or of a draft.
	RemoveDebris(ctx context.Context, s Store, dir string) error
}

// DataLocator is a Filesystem that keeps a volume's files elsewhere than in DataDir, or mounts them with a client
// of their own. Its backend has its own Create and Grow if DataDir is not what they must make and limit.
type DataLocator interface {
	LocateData(s Store, key string) (Place, error)
}

// Retrier is a Filesystem on which a step can fail only because another node is using the same file.
type Retrier interface {
	// IsTransient reports whether the whole operation is worth repeating at once. A stale handle always is.
	IsTransient(err error) bool
}

// Export is what one client mounts.
type Export struct {
	// Name is that of the client's mount point, and must not start with a dot. Volumes
	// whose exports have one name share a client, so it must differ wherever the credentials do.
	Name string

	// Title is for messages, such as "the NFS export files:/kube".
	Title string

	// These are for the Filesystem's own use. By a volume's key, Mount can find its credentials.
	Share, Subdir, Key string
}

// Place is a directory of an export.
type Place struct {
	Export

	// Dir is relative, and is empty for the export's top. No link is followed on the way to it.
	Dir string
}

// Traits are the ways in which filesystems differ.
type Traits struct {
	// Backend is the name of the Kind.
	Backend string

	// FUSE is set if a client is a program, which writes out its own cache when it is unmounted.
	FUSE bool

	// CachesNames is set if a client may not see another node's changes to a directory until it asks for that directory's attributes.
	CachesNames bool

	// NoSymlinks is set if the share cannot hold symbolic links.
	NoSymlinks bool

	// RenameUnlinks is set if a rename that fails may have removed its target.
	RenameUnlinks bool

	// PrivateChanges is set if only a private client may create, grow and delete volumes.
	PrivateChanges bool

	// SlowToStart is set if the steps of a call should share a private client. That must see other nodes' changes at once.
	SlowToStart bool
}

// Backend is for a backend to embed.
type Backend struct {
	config backends.Config
	states nodestate.Store
	fs     Filesystem
	traits Traits
	recent *recentClients
}

var (
	_ backends.Backend        = Backend{}
	_ backends.LabelUpdater   = Backend{}
	_ backends.Identifier     = Backend{}
	_ backends.Grower         = Backend{}
	_ backends.Cleaner        = Backend{}
	_ backends.PreProvisioned = Backend{}
)

// New does no I/O. The states are written by Open, and so keep the secret that it was given.
func New(c backends.Config, states nodestate.Store, fs Filesystem, t Traits) Backend {
	b := Backend{config: c, states: states, fs: fs, traits: t}
	if t.SlowToStart {
		b.recent = &recentClients{roots: map[string]*os.File{}}
	}
	return b
}

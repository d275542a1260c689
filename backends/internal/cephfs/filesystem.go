package cephfs

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"strconv"
	"strings"
	"time"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/sharedfs"
)

// connectSeconds is how long a client waits for a monitor, and then for a metadata server.
const connectSeconds = "15"

// mountLimit ends a mount that neither of those waits has, since other mounts of the pool queue behind it.
const mountLimit = 45 * time.Second

// filesystem tells sharedfs where things are in CephFS, and how to mount them.
type filesystem struct {
	backends.Config
	states nodestate.Store
}

var (
	_ sharedfs.Filesystem  = filesystem{}
	_ sharedfs.DataLocator = filesystem{}
	_ sharedfs.Remover     = filesystem{}
)

func (f filesystem) usesFUSE() bool { return f.Settings["mounter"] == "fuse" }

// export mounts exactly dir, since the user may have no right to its parent.
func export(client, volumeKey, dir string) sharedfs.Export {
	return sharedfs.Export{Name: client, Title: "the CephFS directory " + strconv.QuoteToASCII(dir), Subdir: dir, Key: volumeKey}
}

func (f filesystem) Home(key string) (sharedfs.Place, error) {
	if f.Settings["path"] == "" {
		return sharedfs.Place{}, backends.ErrInvalid.Errorf("this pool has no setting path, so %w; add one to pool.yaml", sharedfs.ErrNoHome)
	}
	return sharedfs.Place{Export: export("catalogue", key, f.Settings["path"])}, nil
}

// Locate takes a path from the filesystem's root.
func (f filesystem) Locate(key, existing string) ([]sharedfs.Place, error) {
	dir, err := parsePath(existing)
	if err != nil {
		return nil, backends.ErrInvalid.Errorf("existing: %w", err)
	}
	login, err := cephconn.LoginFor(f.Settings, f.states, key)
	// The name is a digest of the key too, so that a PV with a wrong key cannot join another PV's client.
	client := backends.Key(strings.Join([]string{login.User, string(login.Key), f.Settings["fsName"]}, " "), "existing"+dir)
	return []sharedfs.Place{{Export: export(client, key, dir)}}, err
}

// LocateData gives each volume a client of its own, because statfs shows only the quota of the directory that is mounted.
//
// The mount table shows the part of the path that is below that directory. It has the
// volume's key and no other, which is how sharedfs finds out that a container still has the volume.
func (f filesystem) LocateData(s sharedfs.Store, key string) (sharedfs.Place, error) {
	subvolumes := path.Join(f.Settings["path"], f.Pool, subvolumesDir)
	v, err := readSubvolume(s, s.Path(key, ""))
	if !errors.Is(err, fs.ErrNotExist) {
		return sharedfs.Place{Export: export(v.name, key, path.Join(subvolumes, v.name)), Dir: path.Join(v.key, dataDir)}, err
	}
	// ceph-fuse cannot mount a snapshot, but only the directory that has it.
	snap, err := readSnapshot(s, s.Path(key, ""))
	return sharedfs.Place{Export: export(key, key, path.Join(subvolumes, snap.of.name, snap.of.key)), Dir: path.Join(snapDir, snap.name, dataDir)}, err
}

func (f filesystem) Mount(ctx context.Context, c sharedfs.Client) error {
	login, err := cephconn.LoginFor(f.Settings, f.states, c.Key)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, mountLimit)
	defer cancel()
	if f.usesFUSE() {
		return f.mountFUSE(ctx, c, login)
	}
	return f.mountKernel(ctx, c, login)
}

func (f filesystem) errDenied(c sharedfs.Client, cause error) error {
	return backends.ErrDenied.Errorf("Ceph refuses client.%[1]s; check its key, and that `ceph auth get client.%[1]s` gives it %s: %w", f.Settings["user"], c.Title, cause)
}

func (f filesystem) errSilent(cause error) error {
	return backends.ErrUnavailable.Errorf("Ceph at %s does not answer; check with `ceph status` that the monitors are up and that a metadata server is active: %w", f.Settings["monitors"], cause)
}

// missingError is Ceph's answer that what was to be mounted does not exist. The kernel does not say which part is missing.
type missingError struct{ fsName, dir string }

func (e missingError) Error() string {
	if e.fsName == "" {
		return "Ceph's default filesystem has no directory " + backends.Quote(e.dir)
	}
	return "Ceph has no filesystem " + e.fsName + ", or that has no directory " + backends.Quote(e.dir)
}

// errMissing is not ErrNotFound, which would make a pool whose path is missing look empty.
func (f filesystem) errMissing(c sharedfs.Client) error {
	return backends.ErrUnavailable.Errorf("%w; create it, or correct pool.yaml", missingError{f.Settings["fsName"], c.Subdir})
}

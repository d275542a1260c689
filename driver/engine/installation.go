package engine

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/identity"
	"stowage/driver/pool"
)

// Installation is a pool that is about to be installed.
type Installation struct {
	Pool pool.Pool

	// DriverDir is the directory that the driver is being installed in. Current is the pool that is installed there
	// now, or nil if there is none or it cannot be read.
	DriverDir string
	Current   *pool.Pool

	// NewStorage accepts storage that is empty or has been replaced. It is the flag --new-storage.
	NewStorage bool
}

// Check refuses an installation after which the driver would no longer find the volumes that it has now. It changes
// nothing itself. It returns a function that stores the pool's identity, both with the data and in a driver's
// directory, for the installer to call.
func (in Installation) Check(ctx context.Context) (bind func(driverDir string) error, err error) {
	next, keep := identity.Of(in.Pool), func(string) error { return nil }
	have, haveErr := identity.Read(in.DriverDir)
	data, dataErr := identity.ReadData(in.Pool)
	if os.Geteuid() != 0 && dataErr != nil {
		return keep, nil //nolint:nilerr // the driver's first call, as root, gives the pool its identity
	}
	for _, err := range []error{haveErr, dataErr} {
		if err != nil && (!in.NewStorage || !host.IsUnreadable(err) || errors.Is(err, backends.ErrConflict)) {
			return nil, err
		}
	}
	was := have
	if was.ID == "" && in.Current != nil {
		was = identity.Of(*in.Current)
	}
	if err := in.checkPoolDir(ctx, was, data); err != nil {
		return nil, err
	}
	if was.Name != "" && (was.Root != next.Root || was.Relocation(in.Pool) != "") {
		err = in.checkRelocation(ctx, was, data)
	} else if !in.NewStorage {
		next.StorageID, err = have.StorageID, in.checkServers(ctx, have.StorageID)
	}
	switch {
	case err != nil:
		return nil, err
	case have.ID == "" && data.ID == "" && os.Geteuid() != 0:
		return keep, nil
	case have.ID == "" && was.Root == next.Root && data.ID == "" && !in.NewStorage && !identity.IsInUse(in.Pool):
		// Nothing proves that this is the disk that the older driver used, so store no identity yet. The pool gets one
		// with its first volume.
		return keep, nil
	}
	return func(driverDir string) (err error) {
		if next.ID, err = identity.Establish(ctx, in.Pool); err != nil {
			return err
		}
		if next.ID == have.ID && next.Root == have.Root && next.Backend == have.Backend && next.Name == have.Name &&
			next.StorageID == have.StorageID && maps.Equal(next.Location, have.Location) {
			return nil
		}
		next.Versioned = have.Versioned
		lock, err := host.LockDir(ctx, driverDir)
		if err != nil {
			return err
		}
		defer lock.Close()
		return next.Write(driverDir)
	}, nil
}

// checkPoolDir checks that the directory which the pool will use is the right one, and that its disk is mounted.
func (in Installation) checkPoolDir(ctx context.Context, was identity.Installed, data identity.Data) error {
	isSameRoot := was.Root == in.Pool.Root
	if was.ID != "" && isSameRoot && !in.NewStorage {
		return was.CheckDisk(in.Pool, data)
	}
	if data.ID != "" {
		return nil
	}
	if err := identity.CheckMounted(in.Pool, isSameRoot && !in.NewStorage); err != nil || in.Pool.Kind.Reach != backends.OwnNode {
		return err
	}
	// There is no identity that records the pool's name. Keys are derived from that name, so they reveal a directory
	// that has been renamed.
	volumes, _ := volumesOf(ctx, in.Pool)
	if len(volumes) > 0 && !slices.ContainsFunc(volumes, func(v backends.Volume) bool { return v.Key == backends.Key(in.Pool.Name, v.Labels.Name) }) {
		return backends.ErrUnavailable.Errorf("the volumes in %s were made by a pool with another name than %q, and could not be found; give the pool and its directory the old name back", in.Pool.Dir(), in.Pool.Name)
	}
	return nil
}

func volumesOf(ctx context.Context, p pool.Pool) ([]backends.Volume, error) {
	backend, err := p.Backend(nil)
	if err != nil {
		return nil, err
	}
	return backend.List(ctx)
}

// checkServers fails if the servers answer with another identity than storageID. It passes if they do not answer,
// because the credentials that they need may be part of this installation.
func (in Installation) checkServers(ctx context.Context, storageID string) error {
	const timeout = 10 * time.Second
	shortCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	backend, err := in.Pool.Backend(nil)
	if err != nil {
		return err
	}
	e := &Engine{pool: in.Pool, backend: backend}
	if err := host.Within(shortCtx, func() error { return e.checkStorageID(shortCtx, storageID) }); errors.As(err, new(wrongStorageError)) {
		return err
	}
	return nil
}

// checkRelocation handles an installation that changes the pool's root, its backend, or a setting that locates its
// data. It refuses one that would leave existing volumes behind.
func (in Installation) checkRelocation(ctx context.Context, was identity.Installed, data identity.Data) error {
	change, isMoved := was.Relocation(in.Pool), was.Root != in.Pool.Root
	if isMoved {
		change = "its root was " + was.Root + ", and is now " + in.Pool.Root
	}
	before, listErr := in.currentVolumes(ctx, was)
	if listErr == nil && len(before) == 0 {
		return nil
	}
	after, _ := volumesOf(ctx, in.Pool)
	for _, v := range before {
		// Under another root, a volume with the same key is at best a copy, so it does not count.
		if isMoved || !slices.ContainsFunc(after, func(other backends.Volume) bool { return other.Key == v.Key && other.Labels.FSID == v.Labels.FSID }) {
			return backends.ErrConflict.Errorf("the installed pool %q has volumes, such as %q, that it would lose sight of: %s; change that back, give the new pool another name, or move or remove the volumes first",
				in.Pool.Name, v.Labels.Name, change)
		}
	}
	isOwnDisk := was.ID != "" && data.ID == was.ID
	hasFollowed := isOwnDisk && was.Relocation(in.Pool) == "" || len(after) > 0 && (isOwnDisk || was.ID == "")
	if len(before) > 0 || hasFollowed || in.NewStorage {
		return nil
	}
	return backends.ErrUnavailable.Errorf("the installed pool %[1]q may have volumes that it would lose sight of: %[2]s, and its old storage cannot be asked (%[3]w); change that back or, if they are gone for good, install with --new-storage",
		in.Pool.Name, change, listErr)
}

func (in Installation) currentVolumes(ctx context.Context, was identity.Installed) ([]backends.Volume, error) {
	if in.Current == nil || in.Current.Root != was.Root || was.Relocation(*in.Current) != "" {
		return nil, errors.New("the installed pool.yaml no longer leads there")
	}
	// Half of the time is kept for the new storage, in case the old one never answers.
	ctx, cancel := withFractionOfTimeLeft(ctx, 2)
	defer cancel()
	if _, err := identity.Check(*in.Current); err != nil {
		return nil, err
	}
	return volumesOf(ctx, *in.Current)
}

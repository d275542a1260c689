package engine

import (
	"context"
	"crypto/rand"
	"log"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/identity"
)

// checkDisk returns ErrUnavailable unless the pool's directory is the one that
// it was installed with. A pool from before there were identities gets one here.
func (e *Engine) checkDisk(ctx context.Context) (identity.State, error) {
	if e.offNode {
		return identity.State{}, nil
	}
	s, err := identity.Check(e.pool)
	if err != nil || s.DriverDir == "" || s.ID != "" || !identity.IsInUse(e.pool) {
		return s, err
	}
	adopted := identity.Of(e.pool)
	if adopted.ID, err = identity.Establish(ctx, e.pool); err == nil {
		err = updateIdentity(ctx, s.DriverDir, func(i *identity.Installed) {
			if i.ID == "" {
				*i = adopted
			}
		})
	}
	if err != nil {
		log.Printf("the pool has no identity yet: %v", err)
		return s, nil
	}
	s.Installed = adopted
	return s, nil
}

func updateIdentity(ctx context.Context, driverDir string, change func(*identity.Installed)) error {
	lock, err := host.LockDir(ctx, driverDir)
	if err != nil {
		return err
	}
	defer lock.Close()
	i, err := identity.Read(driverDir)
	if err != nil {
		return err
	}
	change(&i)
	return i.Write(driverDir)
}

// checkStorage comes before the engine believes that something is absent, or
// makes it. It is checkDisk, and also asks shared storage whether it is the pool's.
func (e *Engine) checkStorage(ctx context.Context) error {
	s, err := e.checkDisk(ctx)
	if err != nil {
		return err
	}
	return e.checkStorageID(ctx, s.StorageID)
}

func (e *Engine) checkStorageID(ctx context.Context, want string) error {
	identifier, ok := e.backend.(backends.Identifier)
	if !ok || want == "" {
		return nil
	}
	id, err := identifier.PoolID(ctx, "")
	if err != nil || id == want {
		return err
	}
	return foreignStorage{backends.ErrUnavailable.Errorf(
		"the %[2]s storage that answers is not the one that held the volumes of pool %[1]q; correct its address or restore it or, if those volumes are gone for good, run `stowage --pool %[1]s install --new-storage`",
		e.pool.Name, e.pool.Kind.Name)}
}

// foreignStorage is storage that answers, and is not the pool's.
type foreignStorage struct{ error }

func (f foreignStorage) Unwrap() error { return f.error }

// rememberStorage is called once the storage has shown one of the pool's volumes, and so is the right one.
func (e *Engine) rememberStorage(ctx context.Context) {
	s, err := e.checkDisk(ctx)
	identifier, ok := e.backend.(backends.Identifier)
	if err != nil || !ok || s.ID == "" || s.StorageID != "" {
		return
	}
	id, err := identifier.PoolID(ctx, rand.Text())
	if err == nil {
		err = updateIdentity(ctx, s.DriverDir, func(i *identity.Installed) { i.StorageID = id })
	}
	if err != nil {
		log.Printf("the pool's storage has no identity yet: %v", err)
	}
}

// fromAnywhere returns the engine for a call that the controller manager may
// make. Its container has the plugin directory, but not the pool's.
func (e *Engine) fromAnywhere() *Engine {
	remote := *e
	remote.offNode = e.pool.Kind.AttachesRemotely
	return &remote
}

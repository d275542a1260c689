package engine

import (
	"context"
	"crypto/rand"
	"log"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/identity"
)

// checkDiskIdentity returns ErrUnavailable unless the pool's directory is the one that the pool was installed with, as
// it is not when its disk is unmounted. A pool that was installed by a release without identities gets one here.
func (e *Engine) checkDiskIdentity(ctx context.Context) (identity.State, error) {
	if e.onController {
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

// checkStorageIdentity calls checkDiskIdentity, and also checks that shared storage is the one that the pool has used
// before. The engine calls it before it concludes that a volume is missing, and so before it creates one.
func (e *Engine) checkStorageIdentity(ctx context.Context) error {
	s, err := e.checkDiskIdentity(ctx)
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
	return wrongStorageError{backends.ErrUnavailable.Errorf(
		"the %[2]s storage that answers is not the one that held the volumes of pool %[1]q; correct its address or restore it or, if those volumes are gone for good, run `stowage --pool %[1]s install --new-storage`",
		e.pool.Name, e.pool.Kind.Name)}
}

// wrongStorageError means that the storage answers, but does not have the pool's identity.
type wrongStorageError struct{ error }

func (f wrongStorageError) Unwrap() error { return f.error }

// recordStorageID gives shared storage an identity if it has none, and stores that on this node. Call it only after the
// storage has returned one of the pool's volumes, which proves that it is the right storage.
func (e *Engine) recordStorageID(ctx context.Context) {
	s, err := e.checkDiskIdentity(ctx)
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

// forController returns the engine for a call that the controller manager may make. Its container has the plugin
// directory but not the pool's, so the identity check and the reserve are skipped.
func (e *Engine) forController() *Engine {
	remote := *e
	remote.onController = e.pool.Kind.AttachesRemotely
	return &remote
}

package sharedfs

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// Store is the pool's directory in the share, as one client shows it.
type Store struct {
	catalog.Catalog

	// PoolDir is the parent of the catalogue's Dir. Neither need exist yet.
	PoolDir string

	home        Place
	cachesNames bool
}

// storeAt returns the store below the top of a client, and does no I/O.
func (b Backend) storeAt(root string, home Place) Store {
	s := Store{PoolDir: filepath.Join(root, home.Dir, b.config.Pool), home: home, cachesNames: b.traits.CachesNames}
	s.Catalog = catalog.New(b.traits.Backend, s.PoolDir, func(ctx context.Context, dir string) error {
		if remover, ok := b.fs.(Remover); ok {
			return remover.RemoveDebris(ctx, s, dir)
		}
		return catalog.RemoveTree(ctx, dir)
	})
	s.RenameUnlinks = b.traits.RenameUnlinks
	return s
}

// Reading runs op through any client. op sees what other nodes have done to the
// volume with this key, which may be empty. It may be run more than once.
func (b Backend) Reading(ctx context.Context, key string, op func(Store) error) error {
	return b.withStore(ctx, key, false, op)
}

// Changing is Reading that keeps other nodes from the volume meanwhile.
func (b Backend) Changing(ctx context.Context, key string, op func(Store) error) error {
	return b.withStore(ctx, key, b.traits.PrivateChanges, func(s Store) error {
		return s.Locked(ctx, key, func() error { return op(s) })
	})
}

func (b Backend) withStore(ctx context.Context, key string, private bool, op func(Store) error) error {
	home, err := b.fs.Home(key)
	if err != nil {
		return err
	}
	root, err := b.connect(ctx, home.Export, private)
	if err != nil {
		return err
	}
	defer root.Close()
	return b.inStore(ctx, pathOf(root), home, key, op)
}

// inStore repeats op if another node gets in its way. That is safe, since any call may be killed and repeated.
func (b Backend) inStore(ctx context.Context, root string, home Place, key string, op func(Store) error) error {
	if _, err := descend(root, home.Dir); errors.Is(err, fs.ErrNotExist) {
		return backends.ErrUnavailable.Errorf("%s has no directory %s; create it, or correct the pool's settings", home.Title, backends.Quote(home.Dir))
	} else if err != nil {
		return err
	}
	const attempts, firstPause = 8, 10 * time.Millisecond
	s := b.storeAt(root, home)
	retrier, hasRetrier := b.fs.(Retrier)
	for n := 1; ; n++ {
		s.refresh(key)
		err := op(s)
		isTransient := errors.Is(err, unix.ESTALE) || err != nil && hasRetrier && retrier.IsTransient(err)
		if !isTransient || n == attempts || ctx.Err() != nil {
			return s.explain(err)
		}
		time.Sleep(firstPause << (n - 1))
	}
}

// explain gives a kind and a remedy to the errors that a server causes.
func (s Store) explain(err error) error {
	switch {
	case err == nil, errors.As(err, new(backends.Failure)):
		return err
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.EROFS):
		return backends.ErrDenied.Errorf("%s refuses this node (%w); on the server, let the user that this node's root acts as write to the pool's directory", s.home.Title, err)
	case errors.Is(err, unix.ESTALE), isOutage(err):
		return backends.ErrUnavailable.Errorf("%s does not answer as it should (%w); check its server, and try again", s.home.Title, err)
	}
	return err
}

// refresh makes the client ask the server about each directory on the way to a
// volume. If one has changed, the client forgets which names it had and lacked.
func (s Store) refresh(key string) {
	if !s.cachesNames {
		return
	}
	dirs := []string{filepath.Dir(s.PoolDir), s.PoolDir, s.Dir}
	if key != "" {
		dirs = append(dirs, s.Path(key, ""))
	}
	for _, dir := range dirs {
		var stat unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, dir+"/", unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &stat) != nil {
			return // what comes next finds the same, and reports it
		}
	}
}

// Locked runs op while other nodes are excluded from one volume. The server drops the lock if this node dies.
func (s Store) Locked(ctx context.Context, key string, op func() error) error {
	if err := host.MakeDir(s.PoolDir); err != nil {
		return err
	}
	f, err := host.OpenNoFollow(filepath.Join(s.PoolDir, "lock"), os.O_RDWR|os.O_CREATE)
	if err != nil {
		return err
	}
	defer f.Close()
	region := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(crc32.ChecksumIEEE([]byte(key))), Len: 1}
	err = host.Poll(ctx, func() (bool, error) {
		err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &region)
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) { // POSIX allows either for a lock that is taken
			return false, nil
		}
		return true, err
	})
	if errors.Is(err, unix.ENOLCK) {
		return backends.ErrUnavailable.Errorf("%s gives no file locks (%w), which keep nodes from undoing each other's changes; turn them on at its server", s.home.Title, err)
	}
	if err != nil {
		return fmt.Errorf("waiting for another node to finish with the volume: %w", err)
	}
	s.refresh(key)
	return op()
}

// descend follows no link: whoever can write to the share could aim one at this node's own files.
func descend(root, path string) (string, error) {
	dir := root
	for element := range strings.SplitSeq(filepath.Clean(path), "/") {
		if element == "." {
			continue
		}
		dir = filepath.Join(dir, element)
		if err := host.CheckDir(dir); err != nil {
			return "", err
		}
	}
	return dir, nil
}

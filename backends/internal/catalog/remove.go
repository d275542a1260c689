package catalog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// RemoveTree removes dir and as much as it can of what is below. It follows no symbolic link and enters no mount. It
// has only one directory open at a time, so the tree may have any depth. Its error names the first thing that it could
// not remove.
func RemoveTree(ctx context.Context, dir string) error {
	parent, err := os.Open(filepath.Dir(dir))
	if err != nil {
		return err
	}
	w := &treeRemover{current: parent}
	defer func() { w.current.Close() }()
	top, err := identify(parent)
	if err != nil {
		return err
	}
	w.levels = []level{{id: top, entries: []string{filepath.Base(dir)}}}
	for len(w.levels) > 1 || len(w.levels[0].entries) > 0 {
		if err := ctx.Err(); err != nil {
			return fmt.Errorf("the deletion is unfinished, and carries on when it is repeated, or at the next gc: %w", err)
		}
		if err := w.step(); err != nil {
			return err
		}
	}
	return w.firstErr
}

type dirID struct{ mount, inode uint64 }

// level is a directory between the top and the current one, with the entries that are still to be removed.
type level struct {
	id      dirID
	name    string
	entries []string
}

type treeRemover struct {
	levels   []level
	current  *os.File
	firstErr error
}

func identify(dir *os.File) (dirID, error) {
	var stat unix.Statx_t
	err := unix.Statx(int(dir.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_MNT_ID, &stat)
	return dirID{stat.Mnt_id, stat.Ino}, os.NewSyscallError("statx", err)
}

// step removes one entry, or moves one level down or up. It fails only if it cannot return to the parent directory.
// Other failures are recorded, and the walk goes on.
func (w *treeRemover) step() error {
	here := &w.levels[len(w.levels)-1]
	if len(here.entries) == 0 {
		return w.leave()
	}
	name := here.entries[0]
	here.entries = here.entries[1:]
	err := unix.Unlinkat(int(w.current.Fd()), name, 0)
	if errors.Is(err, unix.EISDIR) {
		err = w.enter(name)
	}
	w.recordFailure(name, err)
	return nil
}

func (w *treeRemover) open(name string) (*os.File, dirID, error) {
	fd, err := unix.Openat(int(w.current.Fd()), name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, dirID{}, err
	}
	dir := os.NewFile(uintptr(fd), name)
	id, err := identify(dir)
	if err == nil && id.mount != w.levels[0].id.mount {
		err = unix.EBUSY
	}
	if err != nil {
		dir.Close()
	}
	return dir, id, err
}

func (w *treeRemover) enter(name string) error {
	dir, id, err := w.open(name)
	if err != nil {
		return err
	}
	entries, err := dir.Readdirnames(0)
	if err != nil {
		dir.Close()
		return err
	}
	w.current.Close()
	w.current, w.levels = dir, append(w.levels, level{id, name, entries})
	return nil
}

func (w *treeRemover) leave() error {
	name := w.levels[len(w.levels)-1].name
	w.levels = w.levels[:len(w.levels)-1]
	parent, id, err := w.open("..")
	if err != nil {
		return fmt.Errorf("leaving the directory %s: %w", backends.Quote(name), err)
	}
	w.current.Close()
	w.current = parent
	if id != w.levels[len(w.levels)-1].id {
		return backends.ErrInUse.Errorf("something moved the directory %s while it was being deleted; try again", backends.Quote(name))
	}
	w.recordFailure(name, unix.Unlinkat(int(parent.Fd()), name, unix.AT_REMOVEDIR))
	return nil
}

// recordFailure keeps the first failure. Later ones are mostly of that entry's parents, which are then not empty.
func (w *treeRemover) recordFailure(name string, err error) {
	if host.IgnoreMissing(err) == nil || w.firstErr != nil {
		return
	}
	const longest = 300
	for i := len(w.levels) - 1; i > 0; i-- {
		if len(name) > longest {
			name = ".../" + name
			break
		}
		name = w.levels[i].name + "/" + name
	}
	switch {
	case errors.Is(err, unix.EPERM):
		w.firstErr = backends.ErrDenied.Errorf("cannot remove %q from the pool's volumes: %w; if it or its directory is immutable or append-only, run `chattr -ia` on that, and delete again", name, err)
	case errors.Is(err, unix.EBUSY):
		w.firstErr = backends.ErrInUse.Errorf("something is mounted at %q in the pool's volumes; unmount it, and delete again", name)
	default:
		w.firstErr = fmt.Errorf("cannot remove %q from the pool's volumes: %w", name, err)
	}
}

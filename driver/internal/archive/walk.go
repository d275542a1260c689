package archive

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// namesAtOnce is how much of a directory is in memory.
const namesAtOnce = 4096

// node is something in a directory.
type node struct {
	dir  int
	name string

	// fd is -1 unless it is a regular file or a directory, and open.
	fd int
}

// found is a node that a walk has come to. Its path starts with "./", and a directory's ends with "/".
type found struct {
	node
	path string
	stat unix.Stat_t
}

func (f *found) kind() uint32 { return f.stat.Mode & unix.S_IFMT }

func (f *found) id() fileID { return fileID{f.stat.Dev, f.stat.Ino} }

// isShared is true of a file with several names.
func (f *found) isShared() bool { return f.stat.Nlink > 1 && f.kind() != unix.S_IFDIR }

// open is for a regular file that the walk may not have opened. The walk closes it.
func (f *found) open() (err error) {
	if f.fd < 0 && f.kind() == unix.S_IFREG {
		f.fd, err = openToRead(f.dir, f.name, unix.O_NOFOLLOW)
	}
	return err
}

// walker visits a tree that may be changing, each directory before its content.
type walker struct {
	Options
	visit func(*found) error
	files effort
}

// effort is how much a walk does for a regular file before it visits that.
type effort int

const (
	openFiles effort = iota
	statFiles
	nameFiles
)

func walk(ctx context.Context, dir string, o Options, visit func(*found) error) error {
	return walker{o, visit, openFiles}.walk(ctx, dir)
}

func (w walker) walk(ctx context.Context, dir string) error {
	fd, err := openToRead(unix.AT_FDCWD, dir, unix.O_DIRECTORY)
	if err != nil {
		return &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	top := &found{node: node{dir: fd, name: ".", fd: fd}, path: "."}
	if err := unix.Fstat(fd, &top.stat); err != nil {
		unix.Close(fd)
		return &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	return w.directory(ctx, top, 0)
}

// openToRead leaves the access time alone where it may, and does not wait if the name has become a FIFO's.
func openToRead(dir int, name string, flags int) (int, error) {
	flags |= unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NOCTTY | unix.O_NONBLOCK
	fd, err := openat(dir, name, flags|unix.O_NOATIME, 0)
	if errors.Is(err, unix.EPERM) {
		return openat(dir, name, flags, 0)
	}
	return fd, err
}

// directory closes d.
func (w walker) directory(ctx context.Context, d *found, depth int) error {
	d.path += "/"
	file := os.NewFile(uintptr(d.fd), d.path)
	defer file.Close()
	if depth > MaxDepth {
		return at(d.path, errTooDeep)
	}
	if err := w.visit(d); err != nil {
		return at(d.path, err)
	}
	if depth > 0 && isMountPoint(d.fd) {
		w.note(d.path, "what is mounted there is left out")
		return nil
	}
	for {
		entries, err := file.ReadDir(namesAtOnce)
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ENOENT) { // the latter if it has just been removed
			return nil
		} else if err != nil {
			return err
		}
		slices.SortFunc(entries, func(a, b fs.DirEntry) int { return cmp.Compare(a.Name(), b.Name()) })
		for i, entry := range entries {
			if w.ReadAhead && i%filesAhead == 0 {
				readAhead(d.fd, entries[i:min(i+filesAhead, len(entries))])
			}
			if err := cmp.Or(ctx.Err(), w.entry(ctx, d, entry, depth)); err != nil {
				return err
			}
		}
	}
}

func (w walker) entry(ctx context.Context, parent *found, entry fs.DirEntry, depth int) (err error) {
	f := &found{node: node{dir: parent.fd, name: entry.Name(), fd: -1}, path: parent.path + entry.Name()}
	if entry.Type().IsRegular() && w.files == openFiles || entry.IsDir() {
		if f.fd, err = openToRead(f.dir, f.name, unix.O_NOFOLLOW); err == nil {
			err = unix.Fstat(f.fd, &f.stat)
		}
	} else if !entry.Type().IsRegular() || w.files != nameFiles {
		err = unix.Fstatat(f.dir, f.name, &f.stat, unix.AT_SYMLINK_NOFOLLOW)
	}
	if err == nil && f.fd >= 0 && f.kind() == unix.S_IFDIR {
		return w.directory(ctx, f, depth+1)
	}
	isReplaced := err == nil && f.fd < 0 && (f.kind() == unix.S_IFREG && w.files == openFiles || f.kind() == unix.S_IFDIR)
	if err == nil && !isReplaced {
		err = w.visit(f)
	}
	if f.fd >= 0 {
		unix.Close(f.fd)
	}
	if isReplaced || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP) {
		w.note(f.path, "it was removed or replaced meanwhile, and is left out")
		return nil
	}
	return at(f.path, err)
}

func isMountPoint(fd int) bool {
	var stat unix.Statx_t
	return unix.Statx(fd, "", unix.AT_EMPTY_PATH, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// again repeats a system call that a signal has interrupted, as one may on FUSE.
func again(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func openat(dir int, name string, flags int, mode uint32) (int, error) {
	return again(func() (int, error) { return unix.Openat(dir, name, flags, mode) })
}

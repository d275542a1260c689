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

// namesAtOnce is how many of a directory's entries are in memory at a time.
const namesAtOnce = 4096

// fileRef refers to a file of any type, by an open directory and a name in it.
type fileRef struct {
	dir  int
	name string

	// fd is the open file, or -1. Only regular files and directories are ever opened.
	fd int
}

// walkEntry is a file that a walk has reached. Its path starts with "./", and a directory's ends with "/".
type walkEntry struct {
	fileRef
	path string
	stat unix.Stat_t
}

func (f *walkEntry) kind() uint32 { return f.stat.Mode & unix.S_IFMT }

func (f *walkEntry) id() fileID { return fileID{f.stat.Dev, f.stat.Ino} }

// isHardLinked reports whether the file has several names.
func (f *walkEntry) isHardLinked() bool { return f.stat.Nlink > 1 && f.kind() != unix.S_IFDIR }

// open opens a regular file, unless the walk has done so already. The walk closes it.
func (f *walkEntry) open() (err error) {
	if f.fd < 0 && f.kind() == unix.S_IFREG {
		f.fd, err = openToRead(f.dir, f.name, unix.O_NOFOLLOW)
	}
	return err
}

// walker visits a tree that may be changing. It visits each directory before its contents.
type walker struct {
	Options
	visit func(*walkEntry) error
	files fileAccess
}

// fileAccess says what a walk does with a regular file before visiting it: open and stat it, only stat it, or neither.
type fileAccess int

const (
	openFiles fileAccess = iota
	statFiles
	nameFiles
)

func walk(ctx context.Context, dir string, o Options, visit func(*walkEntry) error) error {
	return walker{o, visit, openFiles}.walk(ctx, dir)
}

func (w walker) walk(ctx context.Context, dir string) error {
	fd, err := openToRead(unix.AT_FDCWD, dir, unix.O_DIRECTORY)
	if err != nil {
		return &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	top := &walkEntry{fileRef: fileRef{dir: fd, name: ".", fd: fd}, path: "."}
	if err := unix.Fstat(fd, &top.stat); err != nil {
		unix.Close(fd)
		return &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	return w.directory(ctx, top, 0)
}

// openToRead opens a file without updating its access time, if that is permitted. It does not block if the file has
// been replaced by a FIFO.
func openToRead(dir int, name string, flags int) (int, error) {
	flags |= unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NOCTTY | unix.O_NONBLOCK
	fd, err := openat(dir, name, flags|unix.O_NOATIME, 0)
	if errors.Is(err, unix.EPERM) {
		return openat(dir, name, flags, 0)
	}
	return fd, err
}

// directory visits d and everything in it, and closes d.
func (w walker) directory(ctx context.Context, d *walkEntry, depth int) error {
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
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ENOENT) { // ENOENT if the directory has just been removed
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

func (w walker) entry(ctx context.Context, parent *walkEntry, entry fs.DirEntry, depth int) (err error) {
	f := &walkEntry{fileRef: fileRef{dir: parent.fd, name: entry.Name(), fd: -1}, path: parent.path + entry.Name()}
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

// retryEINTR repeats a system call that a signal has interrupted, as can happen on FUSE.
func retryEINTR(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func openat(dir int, name string, flags int, mode uint32) (int, error) {
	return retryEINTR(func() (int, error) { return unix.Openat(dir, name, flags, mode) })
}

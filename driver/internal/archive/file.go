package archive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"stowage/backends"
	"stowage/driver/host"
)

// IsStandardOutput is true of -, and of such a name as /dev/stdout.
func IsStandardOutput(name string) bool {
	named, err := os.Stat(name)
	stdout, stdoutErr := os.Stdout.Stat()
	return name == "-" || cmp.Or(err, stdoutErr) == nil && os.SameFile(named, stdout)
}

// File gets its name only once it is whole and on disk.
type File struct {
	file *os.File

	// path is empty for a pipe or a device, which is simply written to.
	path string

	// isNamed is set once the file is at draft.
	isNamed bool
	written int64
}

// Create starts an archive, or uses standard output for -. The caller calls Discard in the end.
func Create(ctx context.Context, name string) (*File, error) {
	if IsStandardOutput(name) {
		if term.IsTerminal(unix.Stdout) {
			return nil, backends.ErrInvalid.Errorf("a tar is not for a terminal; give a file, or redirect the output")
		}
		return &File{file: os.Stdout}, nil
	}
	switch info, err := os.Stat(name); {
	case name == "" || os.IsPathSeparator(name[len(name)-1]) || err == nil && info.IsDir():
		return nil, backends.ErrInvalid.Errorf("%s is not the name of a file; give one, such as data.tar", backends.Quote(name))
	case err == nil && !info.Mode().IsRegular():
		f, err := Open(ctx, name, os.O_WRONLY)
		return &File{file: f}, err
	}
	path, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	a := &File{path: host.FollowLinks(path)}
	if a.file, err = os.OpenFile(filepath.Dir(a.path), os.O_WRONLY|unix.O_TMPFILE, 0o600); errors.Is(err, unix.EOPNOTSUPP) {
		_ = os.Remove(a.draft()) // a killed call's
		a.file, err = os.OpenFile(a.draft(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		a.isNamed = true
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, backends.ErrInvalid.Errorf("there is no directory %s; make it first", filepath.Dir(a.path))
	}
	return a, err
}

func (a *File) draft() string {
	return filepath.Join(filepath.Dir(a.path), host.DraftName(filepath.Base(a.path)))
}

// Write starts the disk on what it has written, so that little is left for Commit to wait for.
func (a *File) Write(p []byte) (int, error) {
	const stretch = 8 << 20
	n, err := a.file.Write(p)
	before := a.written / stretch
	if a.written += int64(n); a.path != "" && a.written/stretch > before {
		_ = unix.SyncFileRange(int(a.file.Fd()), before*stretch, stretch, unix.SYNC_FILE_RANGE_WRITE) // Commit reports a failure
	}
	return n, err
}

// Written is the archive's length so far.
func (a *File) Written() int64 { return a.written }

// Commit gives the whole archive its name.
func (a *File) Commit() error {
	if a.path == "" {
		return nil
	}
	if err := a.file.Sync(); err != nil {
		return err
	}
	if !a.isNamed {
		_ = os.Remove(a.draft()) // a killed call's
		if err := unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(int(a.file.Fd())), unix.AT_FDCWD, a.draft(), unix.AT_SYMLINK_FOLLOW); err != nil {
			return fmt.Errorf("making %s: %w", a.draft(), err)
		}
		a.isNamed = true
	}
	if !a.isAtDraft() {
		return backends.ErrConflict.Errorf("another export is writing %s; give each its own file", a.path)
	}
	if err := os.Rename(a.draft(), a.path); err != nil {
		return err
	}
	return host.Sync(filepath.Dir(a.path))
}

func (a *File) isAtDraft() bool {
	opened, err := a.file.Stat()
	named, namedErr := os.Lstat(a.draft())
	return cmp.Or(err, namedErr) == nil && os.SameFile(opened, named)
}

// Discard removes a draft. It does not close the file, which would wait for a write that is stuck. The process is about to end.
func (a *File) Discard() {
	if a.isNamed && a.isAtDraft() {
		_ = os.Remove(a.draft()) // the next export to this name tries again
	}
}

// Open can be interrupted while it waits for the other end of a FIFO.
func Open(ctx context.Context, name string, flags int) (*os.File, error) {
	var f *os.File
	if err := host.Within(ctx, func() (err error) {
		f, err = os.OpenFile(name, flags, 0)
		return err
	}); err != nil {
		return nil, err
	}
	return f, nil
}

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

// IsStandardOutput reports whether name is "-", or a path such as /dev/stdout that refers to standard output.
func IsStandardOutput(name string) bool {
	named, err := os.Stat(name)
	stdout, stdoutErr := os.Stdout.Stat()
	return name == "-" || cmp.Or(err, stdoutErr) == nil && os.SameFile(named, stdout)
}

// File is an archive that is being written. It appears under its name only once it is complete and durable.
type File struct {
	file *os.File

	// path is empty for a pipe or a device, which is written to directly.
	path string

	// isNamed is set once the file is linked at tempPath.
	isNamed bool
	written int64
}

// Create starts an archive file, or uses standard output for "-". The caller must call Discard when it is done, even
// after Commit.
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
		_ = os.Remove(a.tempPath()) // left by a killed export
		a.file, err = os.OpenFile(a.tempPath(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		a.isNamed = true
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, backends.ErrInvalid.Errorf("there is no directory %s; make it first", filepath.Dir(a.path))
	}
	return a, err
}

func (a *File) tempPath() string {
	return filepath.Join(filepath.Dir(a.path), host.DraftName(filepath.Base(a.path)))
}

// Write appends to the archive. It starts writeback as it goes, so that little is left for Commit to wait for.
func (a *File) Write(p []byte) (int, error) {
	const chunk = 8 << 20
	n, err := a.file.Write(p)
	before := a.written / chunk
	if a.written += int64(n); a.path != "" && a.written/chunk > before {
		_ = unix.SyncFileRange(int(a.file.Fd()), before*chunk, chunk, unix.SYNC_FILE_RANGE_WRITE) // Commit's fsync reports any failure
	}
	return n, err
}

// Written returns the archive's length so far.
func (a *File) Written() int64 { return a.written }

// Commit syncs the archive and gives it its name.
func (a *File) Commit() error {
	if a.path == "" {
		return nil
	}
	if err := a.file.Sync(); err != nil {
		return err
	}
	if !a.isNamed {
		_ = os.Remove(a.tempPath()) // left by a killed export
		if err := unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(int(a.file.Fd())), unix.AT_FDCWD, a.tempPath(), unix.AT_SYMLINK_FOLLOW); err != nil {
			return fmt.Errorf("making %s: %w", a.tempPath(), err)
		}
		a.isNamed = true
	}
	if !a.isAtTempPath() {
		return backends.ErrConflict.Errorf("another export is writing %s; give each its own file", a.path)
	}
	if err := os.Rename(a.tempPath(), a.path); err != nil {
		return err
	}
	return host.Sync(filepath.Dir(a.path))
}

func (a *File) isAtTempPath() bool {
	opened, err := a.file.Stat()
	named, namedErr := os.Lstat(a.tempPath())
	return cmp.Or(err, namedErr) == nil && os.SameFile(opened, named)
}

// Discard removes the temporary file, if it is still there. It does not close the file, because that would wait for a
// stuck write, and the process is about to exit anyway.
func (a *File) Discard() {
	if a.isNamed && a.isAtTempPath() {
		_ = os.Remove(a.tempPath()) // the next export to this name tries again
	}
}

// Open opens a file. Unlike os.OpenFile, it can be cancelled while it waits for the other end of a FIFO.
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

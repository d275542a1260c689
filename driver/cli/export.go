package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
)

type exported struct {
	Volume string `json:"volume"`
	File   string `json:"file"`
	Live   bool   `json:"live"`
	contents
}

func (e exported) Print(w io.Writer) {
	source := "a copy of one instant"
	if e.Live {
		source = "the live volume, so what its pods wrote meanwhile may be there in part"
	}
	commandline.Printf(w, "exported %q to %s: %s, from %s\n", e.Volume, e.File, e.summary(), source)
	e.printNotes(w)
}

func export(ctx context.Context, c *cli.Context, t target) (report, error) {
	result := exported{Volume: t.args.Get(0), File: t.args.Get(1), contents: newContents()}
	compression, err := archive.CompressionFor(result.File)
	if err != nil {
		return nil, err
	}
	out, err := createArchiveFile(ctx, result.File)
	if err != nil {
		return nil, err
	}
	defer out.discard()
	// Otherwise a reader that has seen enough would kill the call, and leave its copy behind.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	var bar progressBar
	defer bar.clear()
	request := engine.ReadRequest{Name: result.Volume, Live: c.Bool("live"), Progress: bar.show}
	err = t.engine.Read(ctx, request, func(ctx context.Context, files engine.Files) error {
		var total int64
		if t.pool.Kind.Block {
			_, total, _ = host.FilesystemSpace(files.Dir) // the bar does without
		}
		totals, err := archive.Pack(ctx, files.Dir, out, archive.Options{Compression: compression, Progress: bar.towards(total), Note: result.note})
		result.Live, result.Entries, result.Bytes = files.IsLive, totals.Entries, totals.Bytes
		return err
	})
	if err == nil {
		err = out.commit()
	}
	if err != nil {
		return nil, err
	}
	return result, nil
}

// isStandardOutput is also true of such a name as /dev/stdout.
func isStandardOutput(name string) bool {
	named, err := os.Stat(name)
	stdout, stdoutErr := os.Stdout.Stat()
	return name == "-" || cmp.Or(err, stdoutErr) == nil && os.SameFile(named, stdout)
}

// archiveFile gets its name only once it is whole and on disk.
type archiveFile struct {
	*os.File

	// path is empty for a pipe or a device, which is simply written to.
	path string

	// isNamed is set once the file is at draft.
	isNamed bool
	written int64
}

func createArchiveFile(ctx context.Context, name string) (*archiveFile, error) {
	if isStandardOutput(name) {
		if term.IsTerminal(unix.Stdout) {
			return nil, backends.ErrInvalid.Errorf("a tar is not for a terminal; give a file, or redirect the output")
		}
		return &archiveFile{File: os.Stdout}, nil
	}
	switch info, err := os.Stat(name); {
	case name == "" || os.IsPathSeparator(name[len(name)-1]) || err == nil && info.IsDir():
		return nil, backends.ErrInvalid.Errorf("%s is not the name of a file; give one, such as data.tar", backends.Quote(name))
	case err == nil && !info.Mode().IsRegular():
		f, err := openPatiently(ctx, name, os.O_WRONLY)
		return &archiveFile{File: f}, err
	}
	path, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	a := &archiveFile{path: host.FollowLinks(path)}
	if a.File, err = os.OpenFile(filepath.Dir(a.path), os.O_WRONLY|unix.O_TMPFILE, 0o600); errors.Is(err, unix.EOPNOTSUPP) {
		_ = os.Remove(a.draft()) // a killed call's
		a.File, err = os.OpenFile(a.draft(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		a.isNamed = true
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, backends.ErrInvalid.Errorf("this node has no directory %s; make it first", filepath.Dir(a.path))
	}
	return a, err
}

func (a *archiveFile) draft() string {
	return filepath.Join(filepath.Dir(a.path), host.DraftName(filepath.Base(a.path)))
}

// Write starts the disk on what it has written, so that little is left for commit to wait for.
func (a *archiveFile) Write(p []byte) (int, error) {
	const stretch = 8 << 20
	n, err := a.File.Write(p)
	before := a.written / stretch
	if a.written += int64(n); a.path != "" && a.written/stretch > before {
		_ = unix.SyncFileRange(int(a.Fd()), before*stretch, stretch, unix.SYNC_FILE_RANGE_WRITE) // commit reports a failure
	}
	return n, err
}

func (a *archiveFile) commit() error {
	if a.path == "" {
		return nil
	}
	if err := a.Sync(); err != nil {
		return err
	}
	if !a.isNamed {
		_ = os.Remove(a.draft()) // a killed call's
		if err := unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(int(a.Fd())), unix.AT_FDCWD, a.draft(), unix.AT_SYMLINK_FOLLOW); err != nil {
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

func (a *archiveFile) isAtDraft() bool {
	opened, err := a.Stat()
	named, namedErr := os.Lstat(a.draft())
	return cmp.Or(err, namedErr) == nil && os.SameFile(opened, named)
}

// discard does not close the file, which would wait for a write that is stuck. The process is about to end.
func (a *archiveFile) discard() {
	if a.isNamed && a.isAtDraft() {
		_ = os.Remove(a.draft()) // the next export to this name tries again
	}
}

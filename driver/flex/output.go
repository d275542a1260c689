package flex

import (
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
	"stowage/driver/pool"
)

const (
	logName    = "stowage.log"
	maxLogSize = 1 << 20
)

// takeOutput returns the only way left to the caller's standard output. The
// kubelet parses both streams as one JSON value, so a word from a library or a
// child would fail the call, and a child that kept them open would hang it.
func takeOutput(secrets guard) io.Writer {
	log.SetFlags(log.LstdFlags | log.LUTC | log.Lmsgprefix)
	log.SetPrefix(fmt.Sprintf("[%d] ", os.Getpid()))
	log.SetOutput(redactingWriter{os.Stderr, secrets})

	const firstFree = 3
	private, err := unix.FcntlInt(uintptr(unix.Stdout), unix.F_DUPFD_CLOEXEC, firstFree)
	if err != nil {
		log.SetOutput(io.Discard)
		return os.Stdout
	}
	pointStreamsAt(os.DevNull, 0)
	return os.NewFile(uintptr(private), "stdout")
}

// logTo sends both streams to the pool's log. If that fails they stay discarded.
func logTo(p pool.Pool) {
	path := filepath.Join(p.Dir(), logName)
	info, err := os.Lstat(path)
	switch {
	case err != nil && os.Geteuid() == 0:
		_ = os.MkdirAll(p.Dir(), 0o700)
	case err != nil, !info.Mode().IsRegular():
		return
	case info.Size() >= maxLogSize:
		rotate(path)
	}
	pointStreamsAt(path, os.O_CREATE|os.O_APPEND)
}

// rotate keeps one old log. Of the calls that find the log full, one moves it.
func rotate(path string) {
	f, err := host.OpenNoFollow(path, os.O_RDONLY)
	if err != nil {
		return
	}
	defer f.Close()
	if mine, _ := host.TryLock(f); !mine {
		return
	}
	if info, err := os.Lstat(path); err == nil && info.Size() >= maxLogSize {
		_ = os.Rename(path, path+".1")
	}
}

func pointStreamsAt(path string, flags int) {
	f, err := host.OpenNoFollow(path, os.O_WRONLY|flags)
	if err != nil {
		return
	}
	defer f.Close()
	_ = unix.Dup3(int(f.Fd()), unix.Stdout, 0)
	_ = unix.Dup3(int(f.Fd()), unix.Stderr, 0)
}

type redactingWriter struct {
	to      io.Writer
	secrets guard
}

func (w redactingWriter) Write(line []byte) (int, error) {
	_, err := io.WriteString(w.to, w.secrets.redact(string(line)))
	return len(line), err
}

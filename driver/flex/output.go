package flex

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/identity"
	"stowage/driver/internal/watchdog"
	"stowage/driver/pool"
)

const (
	logName    = "stowage.log"
	maxLogSize = 1 << 20

	// logTimeout is how long a call waits for its log to be written after it has replied.
	logTimeout = watchdog.Margin - 100*time.Millisecond
)

// callLog buffers a call's log until the call has replied, so that a disk that hangs cannot delay the reply.
type callLog struct {
	secrets redactor

	mutex sync.Mutex
	lines bytes.Buffer

	// opened receives true once the standard streams lead to the pool's log, and is closed without that if they never
	// will.
	opened chan bool
}

// takeOutput moves the caller's standard output to a private descriptor, which it returns, and points both standard
// streams at /dev/null. The kubelet parses both streams together as one JSON value. So any output from a library or a
// child process would fail the call, and a child that kept them open would hang it.
func takeOutput(secrets redactor) (io.WriteCloser, *callLog) {
	l := &callLog{secrets: secrets}
	log.SetFlags(log.LstdFlags | log.LUTC | log.Lmsgprefix)
	log.SetPrefix(fmt.Sprintf("[%d] ", os.Getpid()))
	log.SetOutput(l)

	const firstFree = 3
	private, err := unix.FcntlInt(uintptr(unix.Stdout), unix.F_DUPFD_CLOEXEC, firstFree)
	if err != nil {
		return os.Stdout, l
	}
	redirectStreams(os.DevNull, 0)
	return os.NewFile(uintptr(private), "stdout"), l
}

// Write adds one log entry. It indents the entry's continuation lines, so that a user's text cannot pass for a new
// entry.
func (l *callLog) Write(entry []byte) (int, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	indent := ""
	for line := range bytes.Lines([]byte(l.secrets.redact(string(entry)))) {
		line = bytes.ReplaceAll(bytes.TrimSuffix(line, []byte("\n")), []byte("\t"), []byte(" "))
		l.lines.WriteString(indent + commandline.Printable(string(line)) + "\n")
		indent = "\t"
	}
	return len(entry), nil
}

// open redirects both standard streams to the pool's log file, in the background. If that fails, they stay on
// /dev/null.
func (l *callLog) open(p pool.Pool) {
	l.opened = make(chan bool, 1)
	go func() {
		defer close(l.opened)
		// If the pool's disk is not mounted, the log would be written to the disk beneath it.
		if _, err := identity.Check(p); err != nil {
			return
		}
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
		l.opened <- redirectStreams(path, os.O_CREATE|os.O_APPEND)
	}()
}

func (l *callLog) flush() {
	if l.opened == nil {
		return
	}
	shortCtx, cancel := context.WithTimeout(context.Background(), logTimeout)
	defer cancel()
	_ = host.Within(shortCtx, func() error {
		if !<-l.opened {
			return nil
		}
		l.mutex.Lock()
		defer l.mutex.Unlock()
		_, err := l.lines.WriteTo(os.Stderr)
		return err
	})
}

// rotate renames a full log, replacing the previous old one. The lock ensures that only one of several concurrent calls
// does so.
func rotate(path string) {
	f, err := host.OpenNoFollow(path, os.O_RDONLY)
	if err != nil {
		return
	}
	defer f.Close()
	if locked, _ := host.TryLock(f); !locked {
		return
	}
	if info, err := os.Lstat(path); err == nil && info.Size() >= maxLogSize {
		_ = os.Rename(path, path+".1")
	}
}

func redirectStreams(path string, flags int) (ok bool) {
	f, err := host.OpenNoFollow(path, os.O_WRONLY|flags)
	if err != nil {
		return false
	}
	defer f.Close()
	return errors.Join(unix.Dup3(int(f.Fd()), unix.Stdout, 0), unix.Dup3(int(f.Fd()), unix.Stderr, 0)) == nil
}

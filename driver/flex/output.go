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

	// logPatience is how long a call that has answered waits for its log.
	logPatience = watchdog.Margin - 100*time.Millisecond
)

// callLog keeps a call's lines until it has answered, so that a log on a disk that hangs holds nothing up.
type callLog struct {
	secrets guard

	mutex sync.Mutex
	lines bytes.Buffer

	// opened yields true once the standard streams lead to the pool's log, or is closed if they never will.
	opened chan bool
}

// takeOutput returns the only way left to the caller's standard output. The
// kubelet parses both streams as one JSON value, so a word from a library or a
// child would fail the call, and a child that kept them open would hang it.
func takeOutput(secrets guard) (io.WriteCloser, *callLog) {
	l := &callLog{secrets: secrets}
	log.SetFlags(log.LstdFlags | log.LUTC | log.Lmsgprefix)
	log.SetPrefix(fmt.Sprintf("[%d] ", os.Getpid()))
	log.SetOutput(l)

	const firstFree = 3
	private, err := unix.FcntlInt(uintptr(unix.Stdout), unix.F_DUPFD_CLOEXEC, firstFree)
	if err != nil {
		return os.Stdout, l
	}
	pointStreamsAt(os.DevNull, 0)
	return os.NewFile(uintptr(private), "stdout"), l
}

// Write takes one entry. Any further lines of it are indented, so that none can pass for an entry.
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

// open sends both streams to the pool's log, in the background. If that fails they stay discarded.
func (l *callLog) open(p pool.Pool) {
	l.opened = make(chan bool, 1)
	go func() {
		defer close(l.opened)
		// Without the pool's own disk, the log would land on the one beneath.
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
		l.opened <- pointStreamsAt(path, os.O_CREATE|os.O_APPEND)
	}()
}

func (l *callLog) flush() {
	if l.opened == nil {
		return
	}
	brief, cancel := context.WithTimeout(context.Background(), logPatience)
	defer cancel()
	_ = host.Within(brief, func() error {
		if !<-l.opened {
			return nil
		}
		l.mutex.Lock()
		defer l.mutex.Unlock()
		_, err := l.lines.WriteTo(os.Stderr)
		return err
	})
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

func pointStreamsAt(path string, flags int) (ok bool) {
	f, err := host.OpenNoFollow(path, os.O_WRONLY|flags)
	if err != nil {
		return false
	}
	defer f.Close()
	return errors.Join(unix.Dup3(int(f.Fd()), unix.Stdout, 0), unix.Dup3(int(f.Fd()), unix.Stderr, 0)) == nil
}

package sharedfs

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// reuseTime covers the steps of one call. It is short so that a client which dies during a long job is not used again.
const reuseTime = 5 * time.Second

// recentClients keeps a call's private clients open for its next steps, of which a mount
// has about six. They are mounted nowhere, so they still end with the process. A nil one keeps none.
type recentClients struct {
	mutex sync.Mutex
	roots map[string]*os.File
}

// open returns a new descriptor of the top of an export, or nil if there is no recent client.
func (r *recentClients) open(export string) *os.File {
	if r == nil {
		return nil
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if root := r.roots[export]; root != nil {
		return duplicate(root)
	}
	return nil
}

// keep leaves root to the caller.
func (r *recentClients) keep(export string, root *os.File) {
	if r == nil {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.roots[export] != nil {
		return
	}
	kept := duplicate(root)
	if kept == nil {
		return
	}
	r.roots[export] = kept
	time.AfterFunc(reuseTime, func() {
		r.mutex.Lock()
		delete(r.roots, export)
		r.mutex.Unlock()
		kept.Close()
	})
}

// duplicate returns nil if it fails, which costs only another client.
func duplicate(f *os.File) *os.File {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), f.Name())
}

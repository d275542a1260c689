package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// A job is a call that works on a volume's files, for as long as that takes. It
// has the volume mounted, with a record, as a pod would, and has the volume's lock
// only to begin and to end. What shows that it is alive is a lock of its own.
//
// A volume that a job makes has the job's ID as its label Unfinished. Only the
// node that has the job's directory ever removes such a volume unasked.
type job struct {
	*Engine
	key, id string
}

const jobsDir = "jobs"

func newJobID() string { return strings.ToLower(rand.Text()[:16]) }

// home is made first, locked throughout, and removed last.
func (j job) home() string {
	return filepath.Join(host.FollowLinks(j.pool.Dir()), jobsDir, j.key+"."+j.id)
}

// dir is where the volume is mounted.
func (j job) dir() string { return filepath.Join(j.home(), "files") }

// run calls op, and then removes all that the job has left, even if ctx has ended.
func (j job) run(ctx context.Context, op func() error) error {
	if _, err := j.checkDisk(ctx); err != nil {
		return err
	}
	brief, cancel := context.WithTimeout(ctx, j.pool.Timeout)
	defer cancel()
	if _, err := j.clearDeadJobs(brief); err != nil {
		log.Printf("left for gc: %v", err)
	}
	var lock *os.File
	err := j.withReserve(ctx, func() (err error) {
		lock, err = takeLock(ctx, j.home())
		return err
	})
	if err != nil {
		return err
	}
	defer func() {
		_ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) // closing is not enough while a child is being started
		lock.Close()
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), j.pool.Timeout)
		defer cancel()
		if _, err := j.clear(brief); err != nil {
			log.Printf("left for gc: %s: %v", j.key, err)
		}
	}()
	// After a power cut, it is all that leads to an unfinished volume.
	if err := errors.Join(host.Sync(j.path(jobsDir)), host.Sync(j.pool.Dir())); err != nil {
		return err
	}
	return op()
}

// briefly is change for a step of a job, which keeps other calls waiting no longer than any call may.
func (e *Engine) briefly(ctx context.Context, key string, op func(context.Context, *held) error) error {
	ctx, cancel := context.WithTimeout(ctx, e.pool.Timeout)
	defer cancel()
	return e.change(ctx, key, op)
}

// mount stages the held volume with or without the right to repair it, and makes it appear at the job's directory.
func (j job) mount(ctx context.Context, h *held, v backends.Volume, mayRepair, readOnly bool) error {
	if v.Labels.IsBlock() {
		return errNoFiles(v.Labels.Name)
	}
	if err := h.claimTarget(record{Volume: v.Labels.Name, Dir: j.dir(), Job: true}); err != nil {
		return err
	}
	return h.withOpen(ctx, v, func(ctx context.Context, s *staged) error {
		if s.volume.Labels.Unfinished != v.Labels.Unfinished {
			return backends.ErrConflict.Errorf("another node has just replaced volume %q; try again", v.Labels.Name)
		}
		if err := s.stage(ctx, !mayRepair); err != nil {
			return err
		}
		if readOnly {
			return commit(s.dir, j.dir(), unix.MS_RDONLY)
		}
		return commit(s.dir, j.dir(), 0)
	})
}

// unlessHeld shares the lock on a path, and so keeps anyone from taking it. It
// returns nil if somebody has it already.
func unlessHeld(path string) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB); err != nil {
		f.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, nil
		}
		return nil, os.NewSyscallError("flock", err)
	}
	return f, nil
}

// isHeld is false for a path that is missing.
func isHeld(path string) (bool, error) {
	f, err := unlessHeld(path)
	if f != nil {
		f.Close()
	}
	return f == nil && err == nil, host.IgnoreMissing(err)
}

// unmountJob is for a job that has ended. Removing the directory also removes its mounts in other namespaces.
func (h *held) unmountJob(ctx context.Context, dir string) error {
	if err := h.unmount(ctx, dir); err != nil || !exists(dir) {
		return err
	}
	if err := os.Remove(dir); !errors.Is(err, unix.EROFS) {
		return err
	}
	return nil
}

// clear removes a job's mount, its volume unless that was finished, and its home.
// It leaves alone a job that is alive.
func (j job) clear(ctx context.Context) (wasDead bool, err error) {
	home, err := unlessHeld(j.home())
	if home == nil {
		return false, host.IgnoreMissing(err)
	}
	defer home.Close()
	err = j.locked(ctx, j.key, func(ctx context.Context, h *held) error {
		if err := h.unmountJob(ctx, j.dir()); err != nil {
			return err
		}
		if _, err := h.release(ctx); err != nil {
			return err
		}
		h.dropDanglingTarget(targetID(j.dir()))
		switch v, err := h.backend.Lookup(ctx, h.key); {
		case errors.Is(err, backends.ErrNotFound):
			return errors.Join(h.checkStorage(ctx), h.sweep(ctx))
		case err != nil || v.Labels.Unfinished != j.id:
			return err
		}
		return h.delete(ctx)
	})
	if err == nil {
		err = host.IgnoreMissing(os.Remove(j.home()))
	}
	return true, err
}

// jobs returns this node's, alive or dead.
func (e *Engine) jobs() (jobs []job, err error) {
	entries, err := host.ReadDir(e.path(jobsDir))
	for _, entry := range entries {
		if key, id, _ := strings.Cut(entry.Name(), "."); backends.IsKey(key) && id != "" {
			jobs = append(jobs, job{e, key, id})
		}
	}
	return jobs, err
}

func (e *Engine) clearDeadJobs(ctx context.Context) (cleaned []string, err error) {
	jobs, err := e.jobs()
	for _, c := range forEach(ctx, jobs, func(j job) collected {
		wasDead, err := j.clear(ctx)
		return collected{j.key, wasDead && err == nil, err}
	}, func(j job) collected { return collected{key: j.key, err: fmt.Errorf("it is stuck: %w", ctx.Err())} }) {
		if c.isCleaned {
			cleaned = append(cleaned, c.key)
		}
		if c.err != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", c.key, c.err))
		}
	}
	return cleaned, err
}

// examineUnfinished says nothing of a volume whose job is running here.
func (h *held) examineUnfinished(v backends.Volume) []backends.Finding {
	j := job{h.Engine, h.key, v.Labels.Unfinished}
	if isAlive, _ := isHeld(j.home()); isAlive {
		return nil
	}
	finding := backends.Finding{
		Check: "debris", Subject: v.Labels.Name, Severity: backends.Warning,
		Problem: "an import or export that was killed has left this volume, which `stowage ls` does not show", Remedy: "run `stowage gc`",
	}
	if !exists(j.home()) {
		finding.Problem = "an import or export on another node is using this volume, or was killed; `stowage ls` does not show it"
		finding.Remedy = fmt.Sprintf("run `stowage gc` on that node or, if it is gone for good, `stowage rm %s` here", v.Labels.Name)
	}
	return []backends.Finding{finding}
}

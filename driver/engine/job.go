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

// A job is a call that works on a volume's files for as long as it needs, such as an export or an import. It mounts the
// volume with a record, as a pod would, and takes the volume's lock only at its start and its end. It holds a lock on
// its own state directory throughout, by which other calls can tell that it is alive.
//
// A volume that a job creates has the job's ID in its label Unfinished. Such a volume is removed automatically only by
// the node that has the job's state directory.
type job struct {
	*Engine
	key, id string
}

const jobsDir = "jobs"

func newJobID() string { return strings.ToLower(rand.Text()[:16]) }

// stateDir returns the job's own directory. It is created first, stays locked while the job runs, and is removed last.
func (j job) stateDir() string {
	return filepath.Join(host.FollowLinks(j.pool.Dir()), jobsDir, j.key+"."+j.id)
}

// mountDir returns the directory at which the job mounts its volume.
func (j job) mountDir() string { return filepath.Join(j.stateDir(), "files") }

// run creates and locks the job's state directory, calls op, and then cleans up after the job, even if ctx has ended.
func (j job) run(ctx context.Context, op func() error) error {
	if _, err := j.checkDiskIdentity(ctx); err != nil {
		return err
	}
	shortCtx, cancel := context.WithTimeout(ctx, j.pool.Timeout)
	defer cancel()
	if _, err := j.cleanUpDeadJobs(shortCtx); err != nil {
		log.Printf("left for gc: %v", err)
	}
	var lock *os.File
	err := j.retryIfDiskFull(ctx, func() (err error) {
		lock, err = takeLock(ctx, j.stateDir())
		return err
	})
	if err != nil {
		return err
	}
	defer func() {
		// Unlock explicitly: a child that is between fork and exec shares the descriptor, so closing it is not enough.
		_ = unix.Flock(int(lock.Fd()), unix.LOCK_UN)
		lock.Close()
		shortCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), j.pool.Timeout)
		defer cancel()
		if _, err := j.cleanUp(shortCtx); err != nil {
			log.Printf("left for gc: %s: %v", j.key, err)
		}
	}()
	// Make the state directory durable. After a power cut, nothing else leads to the unfinished volume.
	if err := errors.Join(host.Sync(j.path(jobsDir)), host.Sync(j.pool.Dir())); err != nil {
		return err
	}
	return op()
}

// withLockAndTimeout is withLockAndRelease, limited to the pool's timeout. A job has no deadline of its own, and must
// not keep other calls waiting longer than an ordinary call could.
func (e *Engine) withLockAndTimeout(ctx context.Context, key string, op func(context.Context, *lockedVolume) error) error {
	ctx, cancel := context.WithTimeout(ctx, e.pool.Timeout)
	defer cancel()
	return e.withLockAndRelease(ctx, key, op)
}

// mount mounts the locked volume at the job's mountDir. The volume is formatted or repaired only if mayRepair is set.
func (j job) mount(ctx context.Context, lv *lockedVolume, v backends.Volume, mayRepair, readOnly bool) error {
	if v.Labels.IsBlock() {
		return errNoFiles(v.Labels.Name)
	}
	if err := lv.recordTarget(record{Volume: v.Labels.Name, Dir: j.mountDir(), Job: true}); err != nil {
		return err
	}
	return lv.withOpen(ctx, v, func(ctx context.Context, w *workMount) error {
		if w.volume.Labels.Unfinished != v.Labels.Unfinished {
			return backends.ErrConflict.Errorf("another node has just replaced volume %q; try again", v.Labels.Name)
		}
		if err := w.prepareAndMount(ctx, !mayRepair); err != nil {
			return err
		}
		if readOnly {
			return publish(w.dir, j.mountDir(), unix.MS_RDONLY)
		}
		return publish(w.dir, j.mountDir(), 0)
	})
}

// trySharedLock takes a shared flock on path, which keeps anyone from taking an exclusive one. It returns nil and no
// error if another process holds an exclusive one already.
func trySharedLock(path string) (*os.File, error) {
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

// isLocked reports whether a process holds an exclusive flock on path. It returns false if path does not exist.
func isLocked(path string) (bool, error) {
	f, err := trySharedLock(path)
	if f != nil {
		f.Close()
	}
	return f == nil && err == nil, host.IgnoreMissing(err)
}

// unmountJob removes the mount of a job that has ended. It also removes the directory, which makes the kernel drop the
// copies of that mount in other mount namespaces.
func (lv *lockedVolume) unmountJob(ctx context.Context, dir string) error {
	if err := lv.unmount(ctx, dir); err != nil || !host.MayExist(dir) {
		return err
	}
	if err := os.Remove(dir); !errors.Is(err, unix.EROFS) {
		return err
	}
	return nil
}

// cleanUp removes the job's mount, its volume if that is still unfinished, and its state directory. It does nothing if
// the job is still alive.
func (j job) cleanUp(ctx context.Context) (wasDead bool, err error) {
	lock, err := trySharedLock(j.stateDir())
	if lock == nil {
		return false, host.IgnoreMissing(err)
	}
	defer lock.Close()
	err = j.withLock(ctx, j.key, func(ctx context.Context, lv *lockedVolume) error {
		if err := lv.unmountJob(ctx, j.mountDir()); err != nil {
			return err
		}
		if _, err := lv.release(ctx); err != nil {
			return err
		}
		lv.removeDanglingTarget(targetID(j.mountDir()))
		switch v, err := lv.backend.Lookup(ctx, lv.key); {
		case errors.Is(err, backends.ErrNotFound):
			return errors.Join(lv.checkStorageIdentity(ctx), lv.cleanLeftovers(ctx))
		case err != nil || v.Labels.Unfinished != j.id:
			return err
		}
		return lv.delete(ctx)
	})
	if err == nil {
		err = host.IgnoreMissing(os.Remove(j.stateDir()))
	}
	return true, err
}

// jobs returns the pool's jobs on this node, whether they are alive or dead.
func (e *Engine) jobs() (jobs []job, err error) {
	entries, err := host.ReadDir(e.path(jobsDir))
	for _, entry := range entries {
		if key, id, _ := strings.Cut(entry.Name(), "."); backends.IsKey(key) && id != "" {
			jobs = append(jobs, job{e, key, id})
		}
	}
	return jobs, err
}

func (e *Engine) cleanUpDeadJobs(ctx context.Context) (cleaned []string, err error) {
	jobs, err := e.jobs()
	for _, c := range forEach(ctx, jobs, func(j job) gcResult {
		wasDead, err := j.cleanUp(ctx)
		return gcResult{j.key, wasDead && err == nil, err}
	}, func(j job) gcResult { return gcResult{key: j.key, err: fmt.Errorf("it is stuck: %w", ctx.Err())} }) {
		if c.isCleaned {
			cleaned = append(cleaned, c.key)
		}
		if c.err != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", c.key, c.err))
		}
	}
	return cleaned, err
}

// diagnoseUnfinished reports an unfinished volume, unless its job is still running on this node.
func (lv *lockedVolume) diagnoseUnfinished(v backends.Volume) []backends.Finding {
	j := job{lv.Engine, lv.key, v.Labels.Unfinished}
	if isAlive, _ := isLocked(j.stateDir()); isAlive {
		return nil
	}
	finding := backends.Finding{
		Check: "debris", Subject: v.Labels.Name, Severity: backends.Warning,
		Problem: "an import or export that was killed has left this volume, which `stowage ls` does not show", Remedy: "run `stowage gc`",
	}
	if !host.MayExist(j.stateDir()) {
		finding.Problem = "an import or export on another node is using this volume, or was killed; `stowage ls` does not show it"
		finding.Remedy = fmt.Sprintf("run `stowage gc` on that node or, if it is gone for good, `stowage rm %s` here", v.Labels.Name)
	}
	return []backends.Finding{finding}
}

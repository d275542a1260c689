package engine

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/blockfs"
	"stowage/driver/internal/managed"
)

// Space returns the pool's size and free space, or nil if the backend cannot measure them. A node-local pool whose disk
// is not writable has no free space.
func (e *Engine) Space(ctx context.Context) (*backends.Space, error) {
	return e.space(ctx, e.pool.Kind.Reach == backends.OwnNode && e.diagnoseWritable() != nil)
}

// space is Space for a caller that has already checked whether the pool's disk is writable.
func (e *Engine) space(ctx context.Context, isUnwritable bool) (*backends.Space, error) {
	reporter, ok := e.backend.(backends.UsageReporter)
	if _, err := e.checkDiskIdentity(ctx); err != nil || !ok {
		return nil, err
	}
	space, err := reporter.Space(ctx)
	if e.pool.Kind.Reach != backends.OwnNode {
		return &space, err
	}
	if !host.MayExist(e.path(reserveDir)) {
		space.Free = max(space.Free-int64(e.reserveCount())*reserveFileSize, 0) // the first volume will also create the reserve
	}
	if isUnwritable {
		space.Free, space.Largest = 0, 0
	}
	return &space, err
}

// Disk is the filesystem on this node that holds a pool's directory.
type Disk struct {
	// Device is the filesystem's MAJOR:MINOR. Pools with the same Device share their free space.
	Device string

	// Problem, unless empty, says why the filesystem is not writable, and what to do about that.
	Problem string
}

// SpaceAndDisk is Space, and also describes the disk of a node-local pool. For any other pool the Disk is empty.
func (e *Engine) SpaceAndDisk(ctx context.Context) (space *backends.Space, d Disk, err error) {
	if e.pool.Kind.Reach != backends.OwnNode {
		space, err = e.space(ctx, false)
		return space, d, err
	}
	for _, f := range e.diagnoseWritable() {
		d.Problem = fmt.Sprintf("the disk of %s is not writable: %s; %s", f.Subject, f.Problem, f.Remedy)
	}
	if space, err = e.space(ctx, d.Problem != ""); err != nil {
		return nil, d, err
	}
	var stat unix.Stat_t
	if err := unix.Stat(e.diskDir(), &stat); err != nil {
		return nil, d, fmt.Errorf("checking %s: %w", e.diskDir(), err)
	}
	d.Device = fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	return space, d, nil
}

// diskDir returns the directory of a node-local pool's volumes or, if that does not exist yet, its nearest existing
// parent.
func (e *Engine) diskDir() string {
	dir := e.path("volumes")
	for !host.MayExist(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

// diagnoseWritable reports a pool whose disk is read-only or has shut down. It writes nothing, so it does not block on
// a frozen disk.
func (e *Engine) diagnoseWritable() []backends.Finding {
	for _, dir := range []string{e.diskDir(), e.pool.Dir()} {
		if !host.MayExist(dir) {
			continue
		}
		if err := blockfs.CheckRunning(dir); err != nil {
			return backends.Trouble("disk", e.pool.Dir(), err, "see dmesg, stop the pool's pods, and mount its disk again")
		}
		if readOnly, _ := host.IsReadOnly(dir); readOnly {
			return backends.Trouble("disk", e.pool.Dir(), errors.New("it is read-only, so no volume can be mounted or made"), "see dmesg, and make that filesystem writable")
		}
	}
	return nil
}

// checkAcceptsNewVolumes refuses a new volume on a node that no longer has the labels that the pool selects.
func (e *Engine) checkAcceptsNewVolumes() error {
	settings, err := managed.Of(e.pool)
	if settings.NoNewVolumes {
		return backends.ErrNoSpace.Errorf("node %s lacks the labels that pool %q lists under nodes, so it takes no new volumes; use another node, or label this one", settings.Node, e.pool.Name)
	}
	return err
}

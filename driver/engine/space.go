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

// Space measures the pool. It returns nil if the backend cannot. A node-local
// pool whose disk takes no writes has nothing free.
func (e *Engine) Space(ctx context.Context) (*backends.Space, error) {
	meter, ok := e.backend.(backends.UsageReporter)
	if _, err := e.checkDisk(ctx); err != nil || !ok {
		return nil, err
	}
	space, err := meter.Space(ctx)
	if e.pool.Kind.Reach != backends.OwnNode {
		return &space, err
	}
	if !exists(e.path(reserveDir)) {
		space.Free = max(space.Free-int64(e.reserveCount())*reserveFile, 0) // it is made before the first volume
	}
	if e.examineWritable() != nil {
		space.Free, space.Largest = 0, 0
	}
	return &space, err
}

// Disk is the filesystem on this node that holds a pool's directory.
type Disk struct {
	// Device is its MAJOR:MINOR. Pools with the same one draw on the same free space.
	Device string

	// Problem says why it takes no new files, and what to do about that.
	Problem string
}

// Disk describes the pool's.
func (e *Engine) Disk() (d Disk, err error) {
	var stat unix.Stat_t
	if err := unix.Stat(e.diskDir(), &stat); err != nil {
		return d, fmt.Errorf("examining %s: %w", e.diskDir(), err)
	}
	d.Device = fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	for _, f := range e.examineWritable() {
		d.Problem = fmt.Sprintf("the disk of %s takes no writes: %s; %s", f.Subject, f.Problem, f.Remedy)
	}
	return d, nil
}

// diskDir is where a node-local pool's volumes are or, if it has had none yet, the nearest directory above.
func (e *Engine) diskDir() string {
	dir := e.path("volumes")
	for !exists(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

// examineWritable writes nothing, so it does not wait for a disk that is frozen.
func (e *Engine) examineWritable() []backends.Finding {
	for _, dir := range []string{e.diskDir(), e.pool.Dir()} {
		if !exists(dir) {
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

// checkTakesVolumes refuses a new volume on a node that has lost the pool's labels.
func (e *Engine) checkTakesVolumes() error {
	settings, err := managed.Of(e.pool)
	if settings.NoNewVolumes {
		return backends.ErrNoSpace.Errorf("node %s lacks the labels that pool %q lists under nodes, so it takes no new volumes; use another node, or label this one", settings.Node, e.pool.Name)
	}
	return err
}

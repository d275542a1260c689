package engine

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// mark is a small file beside a volume's records, in which one call leaves a note for later calls. The names are stored
// on disk, so they never change.
type mark string

const (
	// dirtyMark means that a killed call may have left something in the storage. See withDirtyMark.
	dirtyMark mark = ".untidy"
	// frozenMark means that a copy may have frozen the volume.
	frozenMark mark = ".frozen"
	// readOnlyMark means that the filesystem may be mounted read-only, because only readers have it. If we made its
	// device read-only too, the mark holds the boot ID and the device's path.
	readOnlyMark mark = ".read-only"
	// growthErrorMark holds the error of the last failed growth, for doctor.
	growthErrorMark mark = ".growth"
	// growthReportedMark holds the mount directory of a starting pod for which Grow has failed once.
	growthReportedMark mark = ".reported"
	// slowCopyMark holds the freeze limit that a copy recently exceeded.
	slowCopyMark mark = ".slow-copy"
	// longCallMark is locked by a call that may hold the volume's lock for longer than the pool's timeout.
	longCallMark mark = ".long-call"
	// idleMark means that nothing has used the volume since a copy began without its lock.
	idleMark mark = ".idle"
	// holderMark means that the volume is open as a raw block volume, and describes its [host.Holder].
	holderMark mark = ".holder"
	// holderTempMark is the temporary file that a call leaves if it is killed while writing holderMark.
	holderTempMark mark = "..holder.new"
)

func (lv *lockedVolume) markPath(m mark) string { return lv.path(recordsDir, lv.key, string(m)) }

func (lv *lockedVolume) hasMark(m mark) bool { return host.MayExist(lv.markPath(m)) }

func (lv *lockedVolume) setMark(m mark, text string) error {
	return os.WriteFile(lv.markPath(m), []byte(text), 0o600)
}

// readMark returns the content of a mark, or "" if it is not set.
func (lv *lockedVolume) readMark(m mark) string {
	text, _ := os.ReadFile(lv.markPath(m))
	return string(text)
}

func (lv *lockedVolume) clearMarks(marks ...mark) (err error) {
	for _, m := range marks {
		// Check first: on a read-only disk, unlink fails with EROFS even for a missing file.
		if lv.hasMark(m) {
			err = errors.Join(err, host.IgnoreMissing(os.NewSyscallError("removing "+lv.markPath(m), unix.Unlink(lv.markPath(m)))))
		}
	}
	return err
}

// withDirtyMark keeps a marker file while step runs. If the process dies, the next release finds the marker and has the
// backend remove its leftovers. A retry cannot be relied on for that: it may never come, or may find the work done and
// return early.
func (lv *lockedVolume) withDirtyMark(step func() error) error {
	// A hard link to a file of the reserve is much quicker to create than a new file. That file may be missing if the
	// disk has been full.
	if os.Link(lv.reservePath(0), lv.markPath(dirtyMark)) != nil && !lv.hasMark(dirtyMark) {
		if err := lv.setMark(dirtyMark, ""); err != nil {
			return err
		}
	}
	err := step()
	return errors.Join(err, lv.clearMarks(dirtyMark))
}

// cleanIfDirty removes the volume's leftovers if a killed call has left the dirty mark.
func (lv *lockedVolume) cleanIfDirty(ctx context.Context) error {
	if !lv.hasMark(dirtyMark) {
		return nil
	}
	if err := lv.cleanLeftovers(ctx); err != nil {
		return err
	}
	return lv.clearMarks(dirtyMark)
}

func (lv *lockedVolume) cleanLeftovers(ctx context.Context) error {
	if cleaner, ok := lv.backend.(backends.Cleaner); ok {
		return cleaner.Sweep(ctx, lv.key)
	}
	return nil
}

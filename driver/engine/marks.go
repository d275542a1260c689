package engine

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// mark is a file beside a volume's records, in which one call leaves word for later ones.
type mark string

const (
	untidyMark   mark = ".untidy"      // a killed call may have left debris
	frozenMark   mark = ".frozen"      // a copy may have frozen the volume
	readOnlyMark mark = ".read-only"   // it may be mounted for readers alone; has the device, if we made that read-only
	growthMark   mark = ".growth"      // has the reason why it was mounted without its growth
	reportedMark mark = ".reported"    // has the directory of a starting pod that has been told of a failed growth
	slowCopyMark mark = ".slow-copy"   // has the time for which a copy froze it in vain
	longCallMark mark = ".long-call"   // is locked by a call that the pool's timeout does not bound
	idleMark     mark = ".idle"        // nothing has used it since a copy began without its lock
	holderMark   mark = ".holder"      // it is a raw block volume, and has the device that a loop device may be holding
	holderDraft  mark = "..holder.new" // a killed call was writing that
)

func (h *held) markPath(m mark) string { return h.path(recordsDir, h.key, string(m)) }

func (h *held) hasMark(m mark) bool { return exists(h.markPath(m)) }

func (h *held) setMark(m mark, text string) error {
	return os.WriteFile(h.markPath(m), []byte(text), 0o600)
}

// readMark is empty for a mark that is not there.
func (h *held) readMark(m mark) string {
	text, _ := os.ReadFile(h.markPath(m))
	return string(text)
}

func (h *held) clearMarks(marks ...mark) (err error) {
	for _, m := range marks {
		// On a read-only disk even a missing file cannot be removed.
		if h.hasMark(m) {
			err = errors.Join(err, host.IgnoreMissing(os.NewSyscallError("removing "+h.markPath(m), unix.Unlink(h.markPath(m)))))
		}
	}
	return err
}

// untidily runs a step that leaves debris if it is killed, and leaves word for the
// next release. The call may never be repeated, or its repeat may find nothing left to do.
func (h *held) untidily(step func() error) error {
	// A second name for a file is much quicker to make than a file, but a full disk may have spent the reserve.
	if os.Link(h.reservePath(0), h.markPath(untidyMark)) != nil && !h.hasMark(untidyMark) {
		if err := h.setMark(untidyMark, ""); err != nil {
			return err
		}
	}
	err := step()
	return errors.Join(err, h.clearMarks(untidyMark))
}

func (h *held) sweepAbandoned(ctx context.Context) error {
	if !h.hasMark(untidyMark) {
		return nil
	}
	if err := h.sweep(ctx); err != nil {
		return err
	}
	return h.clearMarks(untidyMark)
}

func (h *held) sweep(ctx context.Context) error {
	if sweeper, ok := h.backend.(backends.Cleaner); ok {
		return sweeper.Sweep(ctx, h.key)
	}
	return nil
}

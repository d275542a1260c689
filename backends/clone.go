package backends

import (
	"context"
	"errors"
	"time"
)

// ErrWritten is how Hold fails if a raw block volume, whose writers cannot be made to wait, was
// written to during a capture that otherwise succeeded. Storage that captures in one instant ignores it.
var ErrWritten = errors.New("it was written to while it was being copied")

// Cloner is storage that can copy a volume as it is at one instant. That is
// also how snapshots are made: a snapshot is a clone that is never opened.
type Cloner interface {
	// Clone is Create for a volume that starts with another's content, and is
	// independent of it from then on: either may be deleted first. s has its
	// labels in full, and a size no less than the original's.
	Clone(ctx context.Context, from CloneSource, s Spec) (Volume, error)
}

// CloneSource is a volume that is being copied. The engine holds its lock.
type CloneSource struct {
	Volume

	// Hold runs capture once this node has written what it had cached. If the
	// volume is a device, its writers wait meanwhile. If Hold fails, so has the capture,
	// but see [ErrWritten].
	Hold func(capture func() error) error

	// HoldLimit is how long writers can be kept waiting, after which Hold fails.
	// It is zero if none has to wait. A slow copy does what it can before Hold,
	// and returns ErrInvalid if the rest could not be done in this time.
	HoldLimit time.Duration

	// Check, if set, is for a slow capture to call now and then. It fails once Hold is bound to.
	Check func() error

	// Unused returns nothing.
	//
	// Deprecated: a damaged filesystem is wrong about which blocks it uses.
	Unused func() ([]Extent, error)

	// Progress is for a copy that takes time. The total is zero where it is not known.
	Progress func(done, total int64)
}

// Extent is the bytes from Start up to End.
type Extent struct{ Start, End int64 }

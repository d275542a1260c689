package backends

import (
	"context"
	"errors"
	"time"
)

// ErrWritten is returned by [CloneSource.Hold] if the capture succeeded, but a raw block volume was written to during
// it. Such a volume cannot be frozen. A backend whose capture is atomic ignores this error.
var ErrWritten = errors.New("it was written to while it was being copied")

// Cloner is a backend that can make a point-in-time copy of a volume. Snapshots are made the same way: a snapshot is a
// clone that is never opened.
type Cloner interface {
	// Clone is Create for a volume that starts with the content of another. The two are independent afterwards, and
	// either may be deleted first. s has all of its labels filled in, and a size no smaller than the source's.
	Clone(ctx context.Context, from CloneSource, s Spec) (Volume, error)
}

// CloneSource is a volume that is being copied. The engine holds its lock.
type CloneSource struct {
	Volume

	// Hold freezes the source while it runs capture, the step that fixes the copy's content. It first flushes what this
	// node has cached. Only the filesystem of a device is frozen; a directory is just flushed. If Hold fails, the
	// capture must be discarded, but see [ErrWritten].
	Hold func(capture func() error) error

	// HoldLimit is how long the source may stay frozen before Hold fails. It is zero if nothing will be frozen. A
	// backend that copies slowly does as much as it can before Hold, and returns ErrInvalid if the rest could not be
	// done in this time.
	HoldLimit time.Duration

	// Check, if set, should be called periodically by a slow capture. It returns an error as soon as Hold is certain to
	// fail.
	Check func() error

	// Unused returns nothing.
	//
	// Deprecated: a damaged filesystem is wrong about which blocks it uses.
	Unused func() ([]Extent, error)

	// Progress should be called during a slow copy. total is zero if it is not known.
	Progress func(done, total int64)
}

// Extent is a range of bytes that includes Start and excludes End.
type Extent struct{ Start, End int64 }

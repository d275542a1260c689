package backends

import "context"

// Reverter is a backend that can roll a volume back to one of its snapshots. It must also be a [Cloner] and a
// [Cleaner]. The engine calls LastUse, Draft and Swap in that order, and afterwards calls Sweep on the draft's key,
// whether or not they succeeded.
type Reverter interface {
	// LastUse returns an opaque token that changes whenever the volume is mounted writable or replaced. Like Delete, it
	// returns ErrInUse if the volume is open or attached.
	LastUse(ctx context.Context, v Volume) (string, error)

	// Draft makes the draft: a copy of the snapshot at the volume's size. It is not a volume, and Sweep of r.DraftKey
	// must remove it. Draft may take long, so the engine holds only that key's lock, and the volume may be mounted
	// meanwhile.
	Draft(ctx context.Context, r Rollback, progress func(done, total int64)) error

	// Swap atomically replaces the volume with the draft. After a kill the volume is either wholly old or wholly new,
	// and never missing. If it is new, the old content must exist as the snapshot s.Kept, at the latest after Sweep of
	// the draft's key.
	Swap(ctx context.Context, r Rollback, s Swap) error
}

// Rollback names a volume and the snapshot that it is being rolled back to. The snapshot is no larger than the volume.
type Rollback struct {
	Volume, Snapshot Volume

	// DraftKey is the key of the draft. No volume has it, and it is the same for every rollback of one volume.
	DraftKey string
}

// Swap describes the last step of a rollback. The engine holds the locks of the volume, the draft and Kept.
type Swap struct {
	// Labels are the volume's new labels. Any that only a newer Stowage knows must be preserved.
	Labels Labels

	// Kept is the snapshot that the volume's old content becomes.
	Kept Spec

	// Check fails if the volume has been used or changed since LastUse. The backend must call it once it has locked out
	// other nodes.
	Check func() error
}

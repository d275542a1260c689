package backends

import "context"

// Reverter is a [Cloner] and a [Cleaner] that can put a volume back to one of its snapshots.
// The engine calls LastUse, Draft and Swap in that order, and then sweeps the draft's key, whatever has happened.
type Reverter interface {
	// LastUse returns text that differs once the volume has been mounted writable, or replaced.
	// A volume that is open or attached is ErrInUse, as for Delete.
	LastUse(ctx context.Context, v Volume) (string, error)

	// Draft copies the snapshot, at the volume's size, as debris of r.DraftKey. It may take
	// long, so the engine holds the lock of that key alone, and the volume may be mounted meanwhile.
	Draft(ctx context.Context, r Rollback, progress func(done, total int64)) error

	// Swap makes the draft the volume. After a kill the volume is wholly old or wholly new, and
	// never absent. If it is new, the old one is the snapshot s.Kept, at the latest once the draft's key is swept.
	Swap(ctx context.Context, r Rollback, s Swap) error
}

// Rollback is a volume, and the snapshot that it is to become. The snapshot is not the larger.
type Rollback struct {
	Volume, Snapshot Volume

	// DraftKey is no volume's. It is the same for each rollback of one volume.
	DraftKey string
}

// Swap is the last step of a rollback. The engine holds the locks of the volume, the draft and Kept.
type Swap struct {
	// Labels are the volume's from then on. Those that only a newer Stowage knows stay.
	Labels Labels

	Kept Spec

	// Check fails if the volume has been used or changed. It is to be called once no other node could do either.
	Check func() error
}

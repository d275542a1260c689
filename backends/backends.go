// Package backends is the contract between the engine and storage.
//
// A backend describes storage; the engine locks, records, formats and mounts.
//
//   - A pool is a backend with its settings.
//   - A volume's name is what its users call it.
//   - Its key is what the storage calls it: see [Key].
//   - Its labels are what the engine must remember of it. They are kept with
//     the volume, so that the storage is the only catalogue.
//   - A source is the volume as one node sees it: a directory or a device.
//
// Every call of the driver is its own process, and may be killed at any
// point. So each method must converge when it is repeated, and may keep
// nothing in memory. The engine holds the volume's lock on this node around
// every method that changes something.
package backends

import "context"

// Backend is the interface that every kind of storage implements.
type Backend interface {
	// Create creates the volume. Lookup must not find it before its labels are stored. If the volume already exists,
	// Create returns it, or the error from [Volume.Satisfies] if it does not match s.
	Create(ctx context.Context, s Spec) (Volume, error)

	// Lookup returns the volume with this key. It returns ErrNotFound only if the storage says that the volume does not
	// exist, and never because the storage could not be reached.
	Lookup(ctx context.Context, key string) (Volume, error)

	// List returns the pool's volumes. If some cannot be read, it returns the
	// others together with an error that joins a [VolumeError] for each.
	List(ctx context.Context) ([]Volume, error)

	// Relabel replaces the volume's labels, atomically and durably. It preserves labels that only a newer Stowage
	// knows. See also [LabelUpdater].
	//
	// Some storage cannot change labels after creation. Such a backend reports every volume as Mounted, so that no
	// namespace can take an unowned one, and infers Setup from the volume itself. Its Relabel ignores changes to those
	// two, and returns ErrInvalid for any other change.
	Relabel(ctx context.Context, key string, l Labels) error

	// Delete removes the volume and its data, and succeeds if it is already gone. It returns ErrInUse if the volume is
	// open or attached: in any mount namespace of this node, or on any other node as far as the storage can tell.
	Delete(ctx context.Context, key string) error

	// Open makes the volume accessible on this node, as a device or a directory. While the volume is in use, every Open
	// returns the same source. Block storage that several nodes can reach must return ErrInUse to all but one of them.
	Open(ctx context.Context, v Volume) (Source, error)

	// Close undoes Open, even one that was interrupted, but does not undo Attach. It succeeds if the volume is already
	// closed or is missing. It gets no secrets. It removes its files in the pool's directory last, so that it still
	// closes the volume if that directory is read-only.
	Close(ctx context.Context, key string) error
}

// LabelUpdater is a backend that can change some labels without overwriting another node's change to the others. If a
// backend implements it, the engine never calls Relabel.
type LabelUpdater interface {
	// UpdateLabels reads the labels from the storage, calls change on them, and stores the result, unless change fails
	// or changes nothing. It uses the storage's locks or preconditions, if there are any, to keep other writers out in
	// between. It may call change again on newer labels.
	UpdateLabels(ctx context.Context, key string, change func(*Labels) error) error
}

// Replace returns a change for UpdateLabels that replaces all of the labels. A LabelUpdater can implement Relabel with
// it.
func Replace(with Labels) func(*Labels) error {
	return func(l *Labels) error {
		*l = with
		return nil
	}
}

// Identifier is a backend whose shared storage can store an ID for the pool. A node uses the ID to tell the pool's
// storage from empty storage that has taken over its address.
type Identifier interface {
	// PoolID returns the ID that the storage has, or "" if it has none. If it has none and proposal is not empty,
	// PoolID first stores proposal. Of two concurrent proposals exactly one wins.
	PoolID(ctx context.Context, proposal string) (string, error)
}

// Grower is a backend whose volumes can be enlarged.
type Grower interface {
	// Grow makes the volume at least size bytes, and resizes its device if it is open. It never shrinks a volume. When
	// called with the volume's current size, it finishes a Grow that was killed. Growing the filesystem is left to the
	// engine.
	Grow(ctx context.Context, v Volume, size int64) (Volume, error)
}

// Attacher is a backend whose devices can stay attached to a node between mounts.
type Attacher interface {
	// Attach attaches the device to node until Detach is called. If another node has it, Attach returns an ErrInUse
	// that names that node.
	Attach(ctx context.Context, v Volume, node string) (device string, err error)

	// AttachedTo returns the node that the volume is attached to, or "" if there is none.
	AttachedTo(ctx context.Context, v Volume) (node string, err error)

	// AwaitDevice waits for the volume's device to appear on this node, and returns its path. It returns ErrNotFound if
	// the volume is not attached.
	AwaitDevice(ctx context.Context, v Volume) (device string, err error)

	// Detach undoes Attach, even one that was interrupted. The engine calls it after AttachedTo has returned node, but
	// another machine may have moved the volume since.
	Detach(ctx context.Context, v Volume, node string) error
}

// AttachmentChecker is an Attacher for which the single name from AttachedTo is not enough: another program may have
// attached the volume to several nodes, or some nodes may not be visible to the backend.
type AttachmentChecker interface {
	// IsAttachedTo returns false only if the storage can tell that the volume is not attached to node.
	IsAttachedTo(ctx context.Context, v Volume, node string) (bool, error)
}

// PreProvisioned is a backend that can serve volumes which Stowage did not create. A PV names one with the option
// existing. The engine opens and grows such volumes, but never formats, relabels or deletes them.
type PreProvisioned interface {
	// Borrow looks up a pre-provisioned volume by the storage's own name for it. That name is user input, which Borrow
	// must validate. The result has the name as Existing, the given key, and no labels.
	Borrow(ctx context.Context, key, existing string) (Volume, error)
}

// Aliaser stores a PV's key on a pre-provisioned disk. A backend that attaches remotely needs this because detach
// receives only the PV's name, and runs on a machine that has none of the node's state.
type Aliaser interface {
	// Alias stores on a pre-provisioned volume the key of the PV that refers to it.
	Alias(ctx context.Context, v Volume, key string) error

	// Resolve returns the storage's own name for the volume with that alias, or "" if there is none.
	Resolve(ctx context.Context, key string) (existing string, err error)
}

// Fencer is a backend in which a dead node can keep holding a volume, so that no other node can open it.
type Fencer interface {
	// Evict fences the node that holds the volume, so that it can no longer write, and only then frees the volume. It
	// returns that node, or "" if there was none.
	Evict(ctx context.Context, v Volume) (node string, err error)

	// Unstick aborts the volume's pending I/O if this node has been fenced. The engine calls it repeatedly during a
	// slow unmount, which on a fenced node would never finish. It must not discard data that could still be written.
	Unstick(ctx context.Context, key string) error
}

// UsageReporter is a backend that can measure its pool and its volumes. Its Create
// must return ErrNoSpace for a volume that the pool has no room for.
type UsageReporter interface {
	// Space returns the pool's size and free space.
	Space(ctx context.Context) (Space, error)

	// Used returns the bytes in use in a volume, which need not be open.
	Used(ctx context.Context, v Volume) (int64, error)
}

// InodeReporter is a backend with devices that can count the inodes of a volume that is not open.
type InodeReporter interface {
	// Inodes returns the volume's counts. Total is zero for a filesystem with no fixed number of inodes.
	Inodes(ctx context.Context, v Volume) (Inodes, error)
}

// Inodes is how many files a filesystem can hold, and how many it does.
type Inodes struct {
	Total int64 `json:"total"`
	Used  int64 `json:"used"`
}

// Cleaner is a backend in which a killed call can leave something behind, such as a half-made volume.
type Cleaner interface {
	// Debris returns the keys that may have such leftovers.
	Debris(ctx context.Context) ([]string, error)

	// Sweep removes the leftovers of one key. It never removes a volume.
	Sweep(ctx context.Context, key string) error
}

// Reserver is a backend that preallocates a volume's space, and can lose some of that while the volume is mounted.
type Reserver interface {
	// Reserve allocates again whatever has been lost. It changes no data, and is quick if nothing was lost.
	Reserve(ctx context.Context, key string) error
}

// Space is the size of a pool and the space that is free for new volumes, in bytes.
type Space struct {
	Total int64
	Free  int64

	// Largest is, for a pool that overcommits, the size of the largest volume that it would create now. For any other
	// pool it is zero, and Free is the limit.
	Largest int64

	// Storage names where a node-local pool takes its space from, unless that is the
	// filesystem of its directory. Pools with the same Storage draw on the same free space.
	Storage string

	// ThinData and ThinMetadata are the shares, from 0 to 1, that are in use of a thin pool's
	// two areas. Its volumes fail when either is full. For other storage both are zero.
	ThinData, ThinMetadata float64
}

// Source is an open volume. Either Dir or Device is set.
type Source struct {
	Dir    string
	Device string

	// Zeroed promises that the device's unwritten blocks read as zero, so
	// that a filesystem need not clear them.
	Zeroed bool

	// Encrypted warns that unwritten blocks may read as random data, so that a new device need not read as zeros.
	Encrypted bool

	// Pin, if set, keeps the device assigned to this volume until Close, even when nothing has it mounted.
	Pin func() error

	// Done, if set, is called when this process has finished with the source. If nothing has mounted the device by
	// then, it may vanish.
	Done func()
}

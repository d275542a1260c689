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

// Backend is what all storage provides.
type Backend interface {
	// Create makes the volume. Lookup must not find it before it has its labels.
	// If it exists already, Create returns it, or the error of [Volume.Satisfies].
	Create(ctx context.Context, s Spec) (Volume, error)

	// Lookup returns ErrNotFound only when the storage says that the volume is
	// absent, never because the storage could not be asked.
	Lookup(ctx context.Context, key string) (Volume, error)

	// List returns the pool's volumes. If some cannot be read, it returns the
	// others together with an error that joins a [VolumeError] for each.
	List(ctx context.Context) ([]Volume, error)

	// Relabel replaces the volume's labels, atomically and durably. It keeps
	// those that only a newer Stowage knows. See also [LabelUpdater].
	//
	// Some storage cannot change them after creation. It reports every volume as Mounted,
	// so that none is there for a namespace to claim, and Setup as it observes it.
	// Its Relabel ignores those two, and is ErrInvalid for any other change.
	Relabel(ctx context.Context, key string, l Labels) error

	// Delete removes the volume and its data. A missing volume is success. One
	// that is open or attached is ErrInUse: in any mount namespace of this node,
	// and on any other node as far as the storage can tell.
	Delete(ctx context.Context, key string) error

	// Open makes the volume reachable on this node. While the volume is in
	// use, every Open gives the same source. Block storage that several nodes
	// can reach must return ErrInUse to all but one of them.
	Open(ctx context.Context, v Volume) (Source, error)

	// Close undoes Open, even a partial one, but not Attach. It gets no
	// secrets, and succeeds for a volume that is closed or missing. It removes
	// its files in the pool last, so that it does its work though they are read-only.
	Close(ctx context.Context, key string) error
}

// LabelUpdater is storage that can change some labels without undoing another
// node's change to the others. The engine then never calls Relabel.
type LabelUpdater interface {
	// UpdateLabels calls change on the labels that the storage has now, and
	// stores the result, unless change fails or changes nothing. Where the storage
	// has a lock or a precondition, no other change comes in between. change
	// may be called again, on newer labels.
	UpdateLabels(ctx context.Context, key string, change func(*Labels) error) error
}

// Replace returns the change with which UpdateLabels does what Relabel does.
func Replace(with Labels) func(*Labels) error {
	return func(l *Labels) error {
		*l = with
		return nil
	}
}

// Identifier is shared storage that can keep a pool's identity. By it a node
// tells the pool's storage from an empty one that has taken its address.
type Identifier interface {
	// PoolID returns the identity that the storage has, or nothing. Storage with
	// none first takes the proposal, unless that is empty. Of two proposals, one wins.
	PoolID(ctx context.Context, proposal string) (string, error)
}

// Grower is storage whose volumes can be enlarged.
type Grower interface {
	// Grow makes the volume at least size bytes, and an open device with it.
	// It never shrinks one. Given the size that the volume has, it finishes a
	// Grow that was killed. The engine grows the filesystem.
	Grow(ctx context.Context, v Volume, size int64) (Volume, error)
}

// Attacher is block storage whose device can be held on a node between mounts.
type Attacher interface {
	// Attach presents the device to node until Detach. While another node has
	// it, the error is ErrInUse and names that node.
	Attach(ctx context.Context, v Volume, node string) (device string, err error)

	// AttachedTo names the node that has the volume, or is empty.
	AttachedTo(ctx context.Context, v Volume) (node string, err error)

	// AwaitDevice returns the device on this node, or ErrNotFound if the
	// volume is not attached.
	AwaitDevice(ctx context.Context, v Volume) (device string, err error)

	// Detach undoes Attach, even a partial one. It is called when AttachedTo has
	// named node, but another machine may have moved the volume since.
	Detach(ctx context.Context, v Volume, node string) error
}

// AttachmentChecker is an Attacher for which the one name from AttachedTo is not the whole
// truth: somebody else may have attached the volume to several nodes, or one may be out of sight.
type AttachmentChecker interface {
	// IsAttachedTo is false only if the storage can tell that node does not have the volume.
	IsAttachedTo(ctx context.Context, v Volume, node string) (bool, error)
}

// PreProvisioned is storage with volumes that Stowage did not create. The engine
// opens and grows those, but never formats, relabels or deletes one.
type PreProvisioned interface {
	// Borrow is Lookup by the storage's own name for a volume, which it must
	// check. The result has that name as Existing, the given key, and no labels.
	Borrow(ctx context.Context, key, existing string) (Volume, error)
}

// Aliaser is a PreProvisioned that attaches from afar. Detaching is then told only a
// PV's name, on a machine with no state, so the storage must remember the rest.
type Aliaser interface {
	// Alias notes on a borrowed volume the key of the PV that stands for it.
	Alias(ctx context.Context, v Volume, key string) error

	// Resolve returns the storage's own name for the volume with that note, or nothing.
	Resolve(ctx context.Context, key string) (existing string, err error)
}

// Fencer is storage on which a dead node can keep a volume from the others.
type Fencer interface {
	// Evict cuts off the node that holds the volume, and only then frees the
	// volume. It returns that node, or nothing if there was none.
	Evict(ctx context.Context, v Volume) (node string, err error)

	// Unstick is called while an unmount drags on, as one may for ever on a node
	// that has been cut off. It must not give up data that could still be written.
	Unstick(ctx context.Context, key string) error
}

// UsageReporter is storage that can tell how full it is.
type UsageReporter interface {
	// Space measures the pool.
	Space(ctx context.Context) (Space, error)

	// Used returns the bytes in use in a volume, which need not be open.
	Used(ctx context.Context, v Volume) (int64, error)
}

// InodeReporter is block storage that can count the inodes of a volume that is not open.
type InodeReporter interface {
	// Inodes has a Total of zero for a filesystem with no fixed number.
	Inodes(ctx context.Context, v Volume) (Inodes, error)
}

// Inodes is how many files a filesystem can hold, and how many it does.
type Inodes struct {
	Total int64 `json:"total"`
	Used  int64 `json:"used"`
}

// Cleaner is storage in which a killed call leaves debris.
type Cleaner interface {
	// Debris returns the keys that may have some.
	Debris(ctx context.Context) ([]string, error)

	// Sweep removes the debris of one key, and never a volume.
	Sweep(ctx context.Context, key string) error
}

// Reserver is storage that sets a volume's space aside, and can lose some of it while the volume is mounted.
type Reserver interface {
	// Reserve takes back what has been lost. It changes no data, and is quick if nothing has been.
	Reserve(ctx context.Context, key string) error
}

// Space is the size of a pool in bytes, and how much new volumes can have.
type Space struct {
	Total int64
	Free  int64

	// Largest is the size of the largest volume that a pool which overcommits
	// would make now. In any other pool it is zero, and Free is the limit.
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

	// Encrypted warns that they may read as noise, which a new device is then allowed to hold.
	Encrypted bool

	// Pin, if set, keeps the device this volume's until Close, even once nothing has it mounted.
	Pin func() error

	// Done, if set, is called once this process has finished with the source.
	// A device that nothing has mounted by then may vanish.
	Done func()
}

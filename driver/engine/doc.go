// Package engine manages the volumes of one pool on one node. It decides who may mount a volume, and it locks,
// formats, mounts, grows, copies and cleans up. The storage itself is behind [backends.Backend]. The engine knows
// nothing of FlexVolume's arguments and replies, or of exit statuses.
//
// Every call of the driver is a separate process that may be killed at any point, and many run at once. So the engine
// keeps nothing in memory between calls, and every operation is idempotent.
//
// # Glossary
//
//   - A full name identifies a volume in its pool: NAME, NAMESPACE/NAME and the other forms in name.go.
//   - A key is the name under which the storage keeps a volume: see [backends.Key].
//   - Labels are the metadata that is stored with a volume: see [backends.Labels].
//   - An inline volume is one that a pod declares itself. An ephemeral one is also deleted with its pod.
//   - A pre-provisioned volume is one that Stowage did not create. It has no labels.
//   - To open a volume is to have the backend make it a device or a directory on this node.
//   - The work mount is a temporary mount in the pool's directory, where one call prepares a volume.
//   - A target is the directory at which a caller wants a volume. To publish is to bind-mount the work mount there.
//   - A record is a file that says that a volume may be mounted at one target.
//   - A mark is a file beside the records, in which one call leaves a note for later calls.
//   - To release a volume is to free everything that it has on this node and that no mount needs.
//   - A holder is a loop device that keeps a raw block volume's device open: see [host.Holder].
//   - A job is a call that works on a volume's files with no deadline, such as an export.
//   - Leftovers are what a killed call has left in the storage, such as a half-made volume.
//   - The reserve is a few small files that are deleted to make room when the pool's disk is full.
//
// # State on the node
//
// The engine keeps these in the pool's directory:
//
//	records/KEY/        the volume's lock
//	records/KEY/ID      a record
//	records/KEY/.NAME   a mark
//	targets/ID          a link to a record, for calls that know only the target
//	staging/KEY/        the work mount; while the directory exists, the volume may be open
//	inline/KEY          the size that an inline volume is about to have
//	jobs/KEY.ID/        a job's lock and its mount
//	reserve/            the reserve
//
// Each is written before the thing that it stands for, and removed after it. So these files say what may exist, and
// only the kernel and the storage say what does.
//
// # Lock order
//
// The engine's locks are flocks, so they end with the processes that hold them, and they exclude only calls on this
// node. A call that needs several takes them in this order:
//
//  1. A job's state directory. Other calls only test this lock, and never wait for it.
//  2. The draft of a rollback.
//  3. The volume or snapshot that is being created as a copy, or that keeps a rollback's old content.
//  4. The existing volume that is being copied or rolled back. Most calls take only this one.
//  5. Short locks on what the pool shares: inline/, the driver's directory, and any that the backend takes.
//
// # Where to look
//
// A mount starts at [Engine.Mount] and ends at [Engine.Unmount]:
//
//	mount.go          the steps, in order
//	access.go         which volume a request means, and who may have it; also name.go and claim.go
//	target.go         checking and recording the target, and publishing
//	lock.go           the volume's lock; engine.go has lockedVolume, and looks volumes up
//	create.go         creating and deleting; inline.go has the limits of inline volumes
//	workmount.go      opening the volume and mounting it at the work mount
//	filesystem.go     mkfs, the superblock's checks and fsck
//	readonly.go       sharing one filesystem between readers and writers
//	mountoptions.go   the mount options that are allowed; fsgroup.go applies a pod's fsGroup
//	block.go          raw block volumes
//	release.go        unmounting, and undoing a failed call
//
// A growth starts at [Engine.Grow] or [Engine.GrowStorage] in expand.go, or during a mount. grow.go has the steps.
//
// A move is driven from outside the engine, by kubectl stowage and package transfer. Like an export and an import, it
// calls [Engine.Read] in read.go on one node and [Engine.Fill] in fill.go on the other. Both are jobs: see job.go.
// Before its last pass, the sender waits for the pods' mounts to go, in unmounted.go.
//
// The rest:
//
//	clone.go          copying a volume; also snapshot.go, rollback.go, restore.go and freeze.go
//	attach.go         attaching, detaching and taking over from a dead node
//	labels.go         changing labels safely
//	record.go         records; marks.go and longcall.go have the marks
//	kubelet.go        recognising the kubelet's directories
//	parallel.go       working on many volumes, of which some may be stuck
//	identity.go       telling the pool's storage from an empty disk; also installation.go
//	reserve.go        working on a full disk
//	gc.go             cleaning up after killed calls; shutdown.go cleans up as the node stops
//	doctor.go         the checks of `stowage doctor`; also doctor_volume.go
//	inspect.go        listing and measuring; also stats.go, space.go and inodes.go
//
// docs/architecture.md follows a mount, a growth and a move step by step.
package engine

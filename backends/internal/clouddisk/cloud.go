// Package clouddisk turns a cloud's block storage API into a backend. A cloud implements [Cloud] and describes itself
// in a [Service]. This package supplies everything that such backends share: labels, retries, attachment rules and
// finding the device.
//
// The files:
//
//	cloud.go      what a cloud implements
//	session.go    connecting, retrying, and reconciling a disk with the desired state
//	backend.go    Lookup, List, Create and Delete
//	attach.go     Open, Close, Attach and Detach
//	device.go     finding and removing the disk's device on this machine
//	editable.go   labels, aliases and growth, for clouds that can modify a disk
//	immutable.go  the same for clouds that cannot
//	tags.go       storing labels in tags
//	zone.go       choosing a new disk's zone
package clouddisk

import (
	"context"
	"errors"
	"slices"

	"stowage/backends"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/remote"
)

// Cloud is a session with a disk service. A method that changes something returns only when the service's operation has
// finished, and returns that operation's error. Any method may return ErrRaced. Instances are named as
// [backends.InstanceOf] names them.
type Cloud interface {
	// Find returns the disk with the given name. It returns ErrNotFound only if the service says that there is no such
	// disk.
	Find(ctx context.Context, name string) (Disk, error)

	// Existing is Find for a pre-provisioned disk. reference comes from a PV, so Existing must validate it.
	Existing(ctx context.Context, reference string) (Disk, error)

	// List returns all disks, and may leave their AttachedTo empty. If it cannot see all of them it returns an error,
	// with or without those that it could see.
	List(ctx context.Context) ([]Disk, error)

	// Create creates a disk named s.Key, of size s.Size. The tags must be set atomically with the creation.
	Create(ctx context.Context, s backends.Spec, tags map[string]string) error

	Delete(ctx context.Context, d Disk) error

	// Attach is called only for a disk that is not attached, and Detach only for one that is. Detach succeeds if the
	// instance no longer exists.
	Attach(ctx context.Context, d Disk, instance string) error
	Detach(ctx context.Context, d Disk) error

	// Address says how the instance that has the disk attached can identify its device.
	Address(ctx context.Context, d Disk) (finder.Address, error)

	Close(ctx context.Context)
}

// Editor is implemented by a Cloud that can modify a disk. It is required unless the Service is Immutable.
type Editor interface {
	SetTags(ctx context.Context, d Disk, tags map[string]string) error
	Resize(ctx context.Context, d Disk, size int64) error
}

// Verifier is implemented by a Cloud that finds a disk's attachments by querying the machines, some of which may not
// answer.
type Verifier interface {
	// VerifyDetached is called for an instance that the Disk does not list as attached. It returns an error if the
	// instance's disks cannot be read, since the disk may be attached after all.
	VerifyDetached(ctx context.Context, d Disk, instance string) error
}

// ErrRaced reports a transient obstacle, such as a concurrent change. This package then reads the disk again and, if
// the change is still needed, retries it until the deadline.
var ErrRaced = errors.New("another change was under way")

// Disk is a disk's current state, as the service reports it.
type Disk struct {
	// ID is the reference that Existing accepts.
	ID, Name     string
	Size         int64
	Tags         map[string]string
	Zone, Region string
	State        State

	// Status is the service's own name for the state. Remedy, if set, tells the user how to get the disk out of that
	// state. Both are used only in messages.
	Status, Remedy string

	// Encrypted is true if unwritten blocks read as random data instead of zeros.
	Encrypted bool

	// Version is the precondition for an update, in a service that has optimistic concurrency.
	Version string

	// AttachedTo is the instance that the disk is attached to, if any.
	AttachedTo string

	// AlsoAttachedTo lists any further instances. Stowage never attaches a disk to two, and refuses to use one that is.
	AlsoAttachedTo []string
}

func (d Disk) instances() []string { return append([]string{d.AttachedTo}, d.AlsoAttachedTo...) }

// State says whether a disk can be used.
type State int

// The states of a disk.
const (
	Settled  State = iota
	Changing       // being created, attached, detached, resized or deleted
	Broken
	CreateFailed // the service reports that creation failed, so it has never held data

	// Blocked is a possibly long operation, such as a backup. The disk can be used where it is attached, but cannot be
	// attached, detached, grown or deleted.
	Blocked

	// Detaching means that the instance still lists the disk, but a detach has begun and may have stalled.
	Detaching

	// Unknown is any state that the backend does not recognise, or in which it cannot tell where the disk is attached.
	// Such a disk is left alone, and counts as neither absent nor detached.
	Unknown
)

// Config is a pool's settings, with the store that reads the credential files they name.
type Config struct {
	backends.Config
	nodestate.Store
}

func newConfig(c backends.Config) Config { return Config{c, nodestate.New(c, "", "")} }

// Service describes a cloud's backend.
type Service struct {
	Name, Summary string
	Options       backends.Options
	Zoned         bool

	// Immutable is true if a disk's tags and size cannot be changed after it is created.
	Immutable bool

	// Unit is the allocation unit in bytes. Sizes are rounded up to it.
	Unit int64

	// Connect is nil in a build that leaves out the SDK.
	Connect Connect
}

// Connect opens a session.
type Connect func(context.Context, Config) (Cloud, error)

// Kind returns the backend's description.
func (s Service) Kind() backends.Kind {
	return backends.Kind{
		Name: s.Name, Summary: s.Summary, Reach: backends.OneNode, Zoned: s.Zoned,
		Block: true, EnforcesSize: true, AttachesRemotely: true,
		Options: slices.Concat(s.Options, backends.Options{
			remote.CAFileOption,
			backends.FSTypeOption,
			backends.BytesPerInodeOption,
			backends.ModeOption,
		}),
		New: s.constructor(),
	}
}

// Package clouddisk makes a backend of a cloud's disk service. It has all that
// such backends share: labels, retries, who holds a disk, and finding its device.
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

// Cloud is a session with a disk service. Methods that change something return
// once the service has finished, with the error of an operation that failed late.
// Any method may return ErrRaced. Instances are named as by [backends.InstanceOf].
type Cloud interface {
	// Find returns ErrNotFound only when the service says that there is no such disk.
	Find(ctx context.Context, name string) (Disk, error)

	// Existing is Find by whatever a PV may call a disk, which it must check.
	Existing(ctx context.Context, reference string) (Disk, error)

	// List may leave out each disk's Holder. If it cannot see all disks, it returns an error, and may return the others too.
	List(ctx context.Context) ([]Disk, error)

	// Create makes a disk named s.Key, of s.Size, that has the tags from the start.
	Create(ctx context.Context, s backends.Spec, tags map[string]string) error

	Delete(ctx context.Context, d Disk) error

	// Attach is called for a disk with no Holder, and Detach for one with. An
	// instance that no longer exists is success for Detach.
	Attach(ctx context.Context, d Disk, instance string) error
	Detach(ctx context.Context, d Disk) error

	// Address is how the disk shows itself to its Holder.
	Address(ctx context.Context, d Disk) (finder.Address, error)

	Close(ctx context.Context)
}

// Editor is a Cloud that can change a disk. All are, unless their Service is Immutable.
type Editor interface {
	SetTags(ctx context.Context, d Disk, tags map[string]string) error
	Resize(ctx context.Context, d Disk, size int64) error
}

// Verifier is a Cloud that learns who holds a disk by asking the machines, some of which may not answer.
type Verifier interface {
	// VerifyDetached is called for an instance that is not among the disk's holders.
	// It fails if that may be only because the instance's disks cannot be seen.
	VerifyDetached(ctx context.Context, d Disk, instance string) error
}

// ErrRaced means that something which passes by itself got in the way, such as another change.
// The disk is looked at again, and the change is repeated if it is still needed, until the deadline.
var ErrRaced = errors.New("another change was under way")

// Disk is a disk as the service has it now.
type Disk struct {
	// ID is what Existing takes.
	ID, Name     string
	Size         int64
	Tags         map[string]string
	Zone, Region string
	State        State

	// Status is the service's own word for the state, and Remedy, if set, says how to end it. Both are for messages.
	Status, Remedy string

	// Encrypted is true if the disk reads as noise until it is written to.
	Encrypted bool

	// Version is for a service that refuses a change to a disk that has changed since.
	Version string

	// Holder is the instance that it is attached to, if any.
	Holder string

	// AlsoHeldBy has any more. Stowage never attaches a disk twice, and uses none that somebody else has.
	AlsoHeldBy []string
}

func (d Disk) holders() []string { return append([]string{d.Holder}, d.AlsoHeldBy...) }

// State is whether a disk can be used.
type State int

// The states.
const (
	Settled  State = iota
	Changing       // being created, attached, detached, resized or deleted
	Broken
	CreateFailed // its creation failed, by the service's own account, so it has never held data

	// Blocked can last long, as a backup does. The disk can be used where it is attached,
	// but not be attached, detached, grown or deleted.
	Blocked

	// Detaching means that the Holder still lists the disk, but a detach has begun, and may have stalled.
	Detaching

	// Unknown is any state that the backend does not know, or in which it cannot tell
	// who has the disk. Nothing is done with such a disk, and it is neither absent nor free.
	Unknown
)

// Config is a pool's settings, and the files that they name.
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

	// Immutable is true if a disk's tags and size are for ever those that it was made with.
	Immutable bool

	// Unit is what sizes are rounded up to.
	Unit int64

	// Connect is nil in a build that leaves out the SDK.
	Connect Connect
}

// Connect opens a session.
type Connect func(context.Context, Config) (Cloud, error)

// Kind returns the backend's description.
func (s Service) Kind() backends.Kind {
	kind := backends.Kind{
		Name: s.Name, Summary: s.Summary, Reach: backends.OneNode, Zoned: s.Zoned,
		Block: true, EnforcesSize: true, AttachesRemotely: true,
		Options: slices.Concat(s.Options, backends.Options{
			remote.CAFileOption,
			backends.FSTypeOption,
			backends.BytesPerInodeOption,
			backends.ModeOption,
		}),
	}
	if s.Connect != nil {
		kind.New = func(c backends.Config) (backends.Backend, error) {
			if s.Immutable {
				return immutableBackend{backend{s, newConfig(c)}}, nil
			}
			return editableBackend{backend{s, newConfig(c)}}, nil
		}
	}
	return kind
}

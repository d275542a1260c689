package backends

import "strings"

// Kind describes a backend, and makes one for a pool.
type Kind struct {
	Name    string
	Summary string
	Options Options
	Reach   AccessScope

	// Block is true if volumes are devices, which carry a filesystem or are raw block volumes.
	Block bool

	// EnforcesSize is true if writes stop at a volume's size. See also [QuotaEnforcer].
	EnforcesSize bool

	// FixedSize is true for a backend that is no [Grower]. Its StorageClass must
	// forbid growth, which Kubernetes accepts without asking the driver.
	FixedSize bool

	// InlineByDefault lets pods create volumes in a pool that has no inline
	// block. It is safe only where the size is enforced and the space is the
	// node's own. Such a backend must be a UsageReporter.
	InlineByDefault bool

	// AttachesRemotely is true if Attach works from another machine than the
	// node. Nodes are then known by InstanceOf their names.
	AttachesRemotely bool

	// NeedsNetwork is true if a volume's writes cross the node's own network, so
	// that it must be unmounted before a shutdown takes that away.
	NeedsNetwork bool

	// Zoned is true if a volume is tied to a zone, which its first pod should choose.
	Zoned bool

	// KeepsOwnership is true for a shared filesystem whose files the kubelet must
	// neither give to a pod's fsGroup nor relabel for SELinux.
	KeepsOwnership bool

	// KeepsLabels is true if the kubelet applies a pod's fsGroup, but must not have files relabelled for SELinux.
	KeepsLabels bool

	// New must do no I/O, since init calls it. It is nil in a build that leaves
	// out the backend's SDK.
	New func(Config) (Backend, error)
}

// QuotaEnforcer is storage that enforces sizes only where the pool and the node let
// it. It overrides [Kind.EnforcesSize].
type QuotaEnforcer interface {
	// EnforcesSize answers for one volume or, given no key, for new ones. For
	// that it needs no privilege and no network, since init asks.
	EnforcesSize(key string) bool
}

// InstanceOf returns the part of a node's or a virtual machine's name by which
// the two are matched: the first label, in lower case.
func InstanceOf(name string) string {
	label, _, _ := strings.Cut(name, ".")
	return lowerASCII(label)
}

// AccessScope says which nodes can use a volume.
type AccessScope string

// The access scopes.
const (
	OwnNode   AccessScope = "own-node"   // only the node that created it
	OneNode   AccessScope = "one-node"   // any node, one at a time
	ManyNodes AccessScope = "many-nodes" // any number at once
)

// Config is a pool as its backend sees it.
type Config struct {
	// Pool is its name, by which pools that share storage tell their volumes apart.
	Pool string

	// Dir is the pool's directory on this node. It may not exist yet.
	Dir string

	// Settings has passed the checks of the backend's options, and includes
	// their defaults.
	Settings Values

	// ControllerAttaches is true for `attach: controller`.
	ControllerAttaches bool

	// Secrets came with this call, if any did.
	Secrets Secrets
}

// CredentialsDir is where, in a pool's directory, the installer puts credentials.
const CredentialsDir = "credentials"

// Secrets maps the keys of a Kubernetes Secret to its values. They must reach
// no error, file or argv.
type Secrets map[string][]byte

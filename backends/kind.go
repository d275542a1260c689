package backends

import "strings"

// Kind describes a backend: its name, its options, what it can do, and how to construct it for a pool.
type Kind struct {
	Name    string
	Summary string
	Options Options

	// Reach says which nodes can use a volume. The field is current: only the type of that name is deprecated.
	Reach AccessScope

	// Block is true if volumes are devices, which carry a filesystem or are raw block volumes.
	Block bool

	// EnforcesSize is true if writes stop at a volume's size. See also [QuotaEnforcer].
	EnforcesSize bool

	// FixedSize is true for a backend that is not a [Grower]. Its StorageClass must then forbid expansion, because
	// Kubernetes accepts an expansion without asking the driver.
	FixedSize bool

	// InlineByDefault lets pods create inline volumes even if pool.yaml has no inline section. That is safe only if
	// sizes are enforced and the space is the node's own. Such a backend must be a UsageReporter.
	InlineByDefault bool

	// AttachesRemotely is true if Attach can be called from a machine other than the node. The engine then passes node
	// names through [InstanceOf].
	AttachesRemotely bool

	// NeedsNetwork is true if a volume's writes go over the node's own network, so that the volume must be unmounted
	// before a shutdown stops the network.
	NeedsNetwork bool

	// Zoned is true if a volume is tied to a zone, which its first pod should choose.
	Zoned bool

	// KeepsOwnership is true for a shared filesystem whose files the kubelet must
	// neither give to a pod's fsGroup nor relabel for SELinux.
	KeepsOwnership bool

	// KeepsLabels is about SELinux labels, not [Labels]. It is true if the kubelet applies
	// a pod's fsGroup, but must not have files relabelled.
	KeepsLabels bool

	// New constructs the backend for a pool. It must do no I/O, because the verb init calls it. It is nil in a build
	// that leaves out the backend's SDK.
	New func(Config) (Backend, error)
}

// QuotaEnforcer is a backend that enforces sizes only if the pool and the node support that. It overrides
// [Kind.EnforcesSize].
type QuotaEnforcer interface {
	// EnforcesSize reports whether the size of the volume with this key is enforced or, if key is empty, whether that
	// of a new volume would be. The verb init asks the latter, so that must need neither privilege nor network.
	EnforcesSize(key string) bool
}

// InstanceOf returns the first DNS label of a name, in lower case. A node is matched to its virtual machine by
// comparing these.
func InstanceOf(name string) string {
	label, _, _ := strings.Cut(name, ".")
	return lowerASCII(label)
}

// AccessScope says which nodes can use a volume.
type AccessScope = Reach

// The access scopes.
const (
	OwnNode   AccessScope = "own-node"   // only the node that created it
	OneNode   AccessScope = "one-node"   // any node, one at a time
	ManyNodes AccessScope = "many-nodes" // any number at once
)

// Config is what a backend is told about its pool.
type Config struct {
	// Pool is the pool's name. Pools that share one storage system use it to tell their volumes apart.
	Pool string

	// Dir is the pool's directory on this node. It may not exist yet.
	Dir string

	// Settings are the pool's settings, already validated against Kind.Options, and with defaults filled in.
	Settings Values

	// ControllerAttaches is true for `attach: controller`.
	ControllerAttaches bool

	// Secrets are those that came with this call, if any.
	Secrets Secrets
}

// CredentialsDir is where, in a pool's directory, the installer puts credentials.
const CredentialsDir = "credentials"

// Secrets maps the keys of a Kubernetes Secret to its values. The values must never appear in an error, a file or a
// command line.
type Secrets map[string][]byte

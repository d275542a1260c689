package engine

import (
	"strings"

	"stowage/backends"
	"stowage/driver/pool"
)

const (
	maxNameLength  = 253
	nameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
)

// A volume's full name is one of these. Callers cannot put a slash in a name,
// or a colon, so they never collide.
//
//	NAME                  provisioned
//	NAMESPACE/NAME        inline
//	NAMESPACE/NAME/UID    inline and ephemeral
//	existing:NAME         pre-provisioned, by the storage's own name for it
//	snapshot:NAME         a snapshot, which no caller can name as a volume
//	rollback:NAME         the draft of what a volume is being rolled back to

const (
	preProvisionedPrefix = "existing:"
	snapshotPrefix       = "snapshot:"
	rollbackPrefix       = "rollback:"
)

func isSnapshot(fullName string) bool { return strings.HasPrefix(fullName, snapshotPrefix) }

func isPreProvisioned(fullName string) bool { return strings.HasPrefix(fullName, preProvisionedPrefix) }

func isInline(fullName string) bool {
	return strings.Contains(fullName, "/") && !isPreProvisioned(fullName)
}

// FullName returns the full name of the requested volume, assuming that it is not inline. Two PVs for the same
// pre-provisioned volume get the same full name, and so share one lock and one device.
func (r Request) FullName() string {
	if r.Existing != "" {
		return preProvisionedPrefix + r.Existing
	}
	return r.Name
}

// shortName returns the name that the caller used: the full name without an inline volume's namespace and pod UID.
func shortName(fullName string) string {
	parts := strings.Split(fullName, "/")
	return parts[min(1, len(parts)-1)]
}

// IsPV reports whether only a PersistentVolume can have the name. Kubernetes
// allows no dot in the name of a pod's own volume.
func IsPV(name string) bool { return strings.Contains(name, ".") }

// CheckName returns ErrInvalid unless a caller may give a volume this name.
func CheckName(name string) error {
	switch {
	case name == "":
		return backends.ErrInvalid.Errorf(`the volume's name is missing; give one, such as {"name": "data"}`)
	case len(name) > maxNameLength:
		return backends.ErrInvalid.Errorf("the name %s has %d characters, and the limit is %d", backends.Quote(name), len(name), maxNameLength)
	case name[0] == '.' || strings.Trim(name, nameCharacters) != "":
		return backends.ErrInvalid.Errorf("the name %s must be ASCII letters, digits, '-', '_' and '.', and not start with '.'", backends.Quote(name))
	}
	return nil
}

// checkFullName is CheckName, but also accepts the full names of inline and pre-provisioned volumes.
func checkFullName(fullName string) error {
	if isPreProvisioned(fullName) {
		return nil // the backend checks it
	}
	parts := strings.SplitN(fullName, "/", 3)
	if !pool.IsDNSLabel(parts[0]) {
		return CheckName(fullName)
	}
	for _, part := range parts {
		if CheckName(part) != nil {
			return CheckName(fullName)
		}
	}
	return nil
}

func checkNamespace(namespace string) error {
	if !pool.IsDNSLabel(namespace) {
		return backends.ErrInvalid.Errorf("%s is not a namespace; one has up to 63 lower-case letters, digits and inner hyphens", backends.Quote(namespace))
	}
	return nil
}

package cluster

import (
	"cmp"
	"strings"

	"stowage/driver/kube/internal/report"
)

// NameInPool prefixes a snapshot's name with its namespace, so that namespaces cannot collide. The result is
// unambiguous because a namespace has no dot.
func NameInPool(namespace, name string) string { return namespace + "." + name }

// NamespaceOf returns the namespace of the claim or inline volume that a snapshot was taken of. It never trusts the
// snapshot's name. It returns "" for a snapshot of a volume that was created by hand.
func NamespaceOf(s report.Snapshot) string {
	if namespace, _, found := strings.Cut(cmp.Or(s.Claim, s.Volume), "/"); found && !strings.Contains(namespace, ":") {
		return namespace
	}
	return ""
}

// ShortName is the inverse of NameInPool. A name that lacks the namespace's prefix is returned as it is.
func ShortName(namespace, inPool string) string {
	return cmp.Or(strings.TrimPrefix(inPool, NameInPool(namespace, "")), inPool)
}

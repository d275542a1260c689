// Package immutable supports storage that cannot change a volume's labels after creating it. See Relabel in
// [backends.Backend].
package immutable

import "stowage/backends"

// ErrLabels is the error for a change of labels that the storage cannot store.
var ErrLabels = backends.ErrInvalid.Errorf("this storage cannot change a volume's owner or other labels; give provision the option namespace, or reach the data by a PersistentVolume with the option existing")

// Labels returns the labels to store with a new volume. They say Mounted from the start, so that no namespace can claim
// the volume by mounting it first: the storage could not record that owner.
func Labels(l backends.Labels) backends.Labels {
	l.Mounted = true
	return l
}

// Relabel succeeds if want differs from the volume's labels only in Setup and Mounted, which need not be stored.
// Otherwise it returns ErrLabels.
func Relabel(has, want backends.Labels) error {
	want.Setup, want.Mounted = has.Setup, has.Mounted
	if want != has {
		return ErrLabels
	}
	return nil
}

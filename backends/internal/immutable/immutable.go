// Package immutable is for storage that cannot change a volume's labels once it has
// made the volume. See Relabel in [backends.Backend].
package immutable

import "stowage/backends"

// ErrLabels refuses a change that could not be kept.
var ErrLabels = backends.ErrInvalid.Errorf("this storage cannot change a volume's owner or other labels; give provision the option namespace, or reach the data by a PersistentVolume with the option existing")

// Labels returns those to store with a new volume. It counts as mounted from the
// start, since the storage could not remember which namespace came first.
func Labels(l backends.Labels) backends.Labels {
	l.Mounted = true
	return l
}

// Relabel succeeds if want differs from what the volume has only in its progress.
func Relabel(has, want backends.Labels) error {
	want.Setup, want.Mounted = has.Setup, has.Mounted
	if want != has {
		return ErrLabels
	}
	return nil
}

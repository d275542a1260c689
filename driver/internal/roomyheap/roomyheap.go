// Package roomyheap spares each call of the full build a garbage collection,
// which the vendors' SDKs would set off while they initialise.
//
// It is a package of its own so that it runs before them: Go initialises packages
// in the order of their paths, and the SDKs wait for net/http's under "vendor/".
package roomyheap

import "runtime/debug"

func init() {
	debug.SetGCPercent(400) // the first collection is then at 16 MB
}

// Package roomyheap saves each call of the full build a garbage collection, which the vendors' SDKs would otherwise
// trigger while they initialise.
//
// It is a separate package so that its init runs before theirs. Go initialises packages in the order of their import
// paths, and the SDKs wait for net/http's dependencies under "vendor/".
package roomyheap

import "runtime/debug"

func init() {
	debug.SetGCPercent(400) // the first collection is then at 16 MB
}

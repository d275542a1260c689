// Package all lists the backends in this build.
package all

import (
	"stowage/backends"
	"stowage/backends/dir"
	"stowage/backends/image"
)

// Kinds returns every backend.
func Kinds() []backends.Kind {
	return []backends.Kind{image.Kind(), dir.Kind()}
}

//go:build lite

package quobyte

import "stowage/backends"

// newBackend is nil in the lite build, which leaves this backend out.
var newBackend func(backends.Config) (backends.Backend, error)

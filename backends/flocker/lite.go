//go:build lite

package flocker

import "stowage/backends"

var newBackend func(backends.Config) (backends.Backend, error)

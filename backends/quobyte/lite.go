//go:build lite

package quobyte

import "stowage/backends"

var newBackend func(backends.Config) (backends.Backend, error)

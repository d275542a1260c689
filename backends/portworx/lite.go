//go:build lite

package portworx

import "stowage/backends"

var newBackend func(backends.Config) (backends.Backend, error)

//go:build lite

package clouddisk

import "stowage/backends"

// constructor is nil here, so that the linker can drop the rest of this package.
func (Service) constructor() func(backends.Config) (backends.Backend, error) { return nil }

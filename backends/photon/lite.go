//go:build lite

package photon

import "stowage/backends/internal/clouddisk"

// connect is nil in the lite build, which leaves this backend out.
var connect clouddisk.Connect

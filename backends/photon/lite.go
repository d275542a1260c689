//go:build lite

package photon

import "stowage/backends/internal/clouddisk"

var connect clouddisk.Connect

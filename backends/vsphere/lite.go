//go:build lite

package vsphere

import "stowage/backends/internal/clouddisk"

var connect clouddisk.Connect

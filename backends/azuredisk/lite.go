//go:build lite

package azuredisk

import "stowage/backends/internal/clouddisk"

var connect clouddisk.Connect

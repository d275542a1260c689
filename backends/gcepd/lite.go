//go:build lite

package gcepd

import "stowage/backends/internal/clouddisk"

var connect clouddisk.Connect

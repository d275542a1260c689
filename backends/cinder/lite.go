//go:build lite

package cinder

import "stowage/backends/internal/clouddisk"

var connect clouddisk.Connect

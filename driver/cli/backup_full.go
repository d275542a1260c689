//go:build !lite

package cli

const hasBackups = true

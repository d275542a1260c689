//go:build lite

package cli

// hasBackups is a constant so that the linker leaves the backup code out of the lite build.
const hasBackups = false

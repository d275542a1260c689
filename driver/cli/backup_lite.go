//go:build lite

package cli

// As a constant, it keeps their code out of the program.
const hasBackups = false

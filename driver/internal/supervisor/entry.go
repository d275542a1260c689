//go:build amd64 || arm64

package supervisor

// entry is the whole of the supervisor, and the program's entry point. No Go code calls it.
func entry() //nolint:unused // the Makefile gives it to the linker

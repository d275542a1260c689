//go:build amd64 || arm64

package supervisor

// entry is the supervisor's whole life. Only the kernel calls it.
func entry() //nolint:unused // the Makefile gives it to the linker

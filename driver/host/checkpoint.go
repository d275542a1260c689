//go:build !faults

package host

// Checkpoint names a step at which tests stop the driver. It does nothing
// unless the driver was built with the tag "faults".
func Checkpoint(string) {}

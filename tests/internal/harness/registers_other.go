//go:build !amd64

package harness

import "errors"

var errNoInjection = errors.New("faults can be injected into system calls only on amd64")

func skipCall(int) error          { return errNoInjection }
func setResult(int, int64) error  { return errNoInjection }
func setLength(int, uint64) error { return errNoInjection }

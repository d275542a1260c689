package backends

import "fmt"

// Failure is a kind of error, for errors.Is. Front ends map each to a code.
type Failure string

// The kinds of error that a caller can act on.
const (
	ErrInvalid     Failure = "invalid"
	ErrDenied      Failure = "denied"
	ErrNotFound    Failure = "not found"
	ErrConflict    Failure = "conflict"
	ErrInUse       Failure = "in use"
	ErrNoSpace     Failure = "no space"
	ErrUnavailable Failure = "unavailable"
)

func (f Failure) Error() string { return string(f) }

// Errorf returns an error of this kind. Its text is only the message, which
// becomes a pod's event and should name the cause and the remedy.
func (f Failure) Errorf(format string, args ...any) error {
	return explained{kind: f, cause: fmt.Errorf(format, args...)}
}

type explained struct {
	kind  Failure
	cause error
}

func (e explained) Error() string   { return e.cause.Error() }
func (e explained) Unwrap() []error { return []error{e.kind, e.cause} }

// VolumeError is how List reports one volume that it cannot read, in storage that otherwise works.
type VolumeError struct {
	Key string
	Err error
}

func (e VolumeError) Error() string { return e.Err.Error() }
func (e VolumeError) Unwrap() error { return e.Err }

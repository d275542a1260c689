package host

import "context"

// Within runs op, and stops waiting for it when ctx ends. It is for system
// calls, which cannot be cancelled. op may run on, so the caller must not touch
// what op writes unless the result is nil.
func Within(ctx context.Context, op func() error) error {
	done := make(chan error, 1)
	go func() { done <- op() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

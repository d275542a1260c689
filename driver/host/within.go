package host

import "context"

// Within runs op, and stops waiting for it when ctx ends. It is for system calls, which cannot be cancelled. op may
// then still be running, so the caller must not read what op writes unless Within returned nil.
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

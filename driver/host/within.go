package host

import (
	"context"
	"time"
)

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

// WithGracePeriod returns a context that ends grace after ctx does. It bounds the wait for work that needs some time
// to clean up once it has been cancelled.
func WithGracePeriod(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	extended, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(grace, cancel) })
	return extended, func() {
		stop()
		cancel()
	}
}

package remote

import (
	"context"
	"time"
)

// sleep waits for duration. It returns the context's error if ctx ends first.
func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(duration):
		return nil
	}
}

// Until polls done until it returns true or an error. The interval grows, to stay within a cloud's rate limits.
func Until(ctx context.Context, done func() (bool, error)) error {
	const first, last = 100 * time.Millisecond, 3 * time.Second
	for pause := first; ; pause = min(pause*3/2, last) {
		if finished, err := done(); finished || err != nil {
			return err
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

package remote

import (
	"context"
	"time"
)

// sleep returns early, with an error, if ctx ends.
func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(duration):
		return nil
	}
}

// Until asks until the answer is yes, ever less often, as is polite to a cloud.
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

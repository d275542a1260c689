package watchdog

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// RunWhileAlive is like Run, for work that may take any length of time. It cancels op's context once op has not called
// alive for timeout.
func RunWhileAlive[Result any](ctx context.Context, timeout time.Duration, what string, op func(ctx context.Context, alive func()) (Result, error)) (Result, error) {
	stalled := fmt.Errorf("%s made no progress for %s, perhaps for a failing disk, a dead server or another call's lock: %w", what, timeout, context.DeadlineExceeded)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(timeout, func() { cancel(stalled) })
	defer silence.Stop()
	result, err := untilDone(ctx, what, func(ctx context.Context) (Result, error) { return op(ctx, func() { silence.Reset(timeout) }) })
	if errors.Is(err, context.Canceled) && errors.Is(context.Cause(ctx), stalled) {
		err = stalled
	}
	return result, err
}

package agent

import (
	"context"
	"time"
)

// signal wakes one loop. Sends never block, and those that arrive while the loop is busy are coalesced.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// sleep waits for duration, for ctx to end, or for wake, which may be nil. It reports whether wake ended the wait.
func sleep(ctx context.Context, duration time.Duration, wake signal) (woken bool) {
	select {
	case <-wake:
		return true
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return false
}

package agent

import (
	"context"
	"time"
)

// signal wakes one loop. Many sends before it looks count as one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// sleep returns early if ctx ends or wake, which may be nil, is sent.
func sleep(ctx context.Context, duration time.Duration, wake signal) (woken bool) {
	select {
	case <-wake:
		return true
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return false
}

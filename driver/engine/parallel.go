package engine

import (
	"context"
	"time"

	"stowage/driver/host"
)

const (
	// staggerDelay is how long one item's task may run before the next one starts in parallel with it.
	staggerDelay = 50 * time.Millisecond

	// gracePeriod is how long tasks are still waited for after their context has ended.
	gracePeriod = RollbackTime / 2
)

// forEach runs a task for each item and returns the results in order. Quick tasks run one after another, but a slow or
// stuck one does not hold up the rest. If a task has not ended shortly after ctx does, it is left running, and its
// result is that of onTimeout.
func forEach[Item, Result any](ctx context.Context, items []Item, task, onTimeout func(Item) Result) []Result {
	outcomes := make([]chan Result, len(items))
	for i, item := range items {
		outcomes[i] = make(chan Result, 1)
		if ctx.Err() != nil {
			outcomes[i] <- onTimeout(item)
			continue
		}
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			outcomes[i] <- task(item)
		}()
		select {
		case <-ended:
		case <-time.After(staggerDelay):
		}
	}

	waitCtx, cancel := host.WithGracePeriod(ctx, gracePeriod)
	defer cancel()
	results := make([]Result, len(items))
	for i, outcome := range outcomes {
		if len(outcome) > 0 {
			results[i] = <-outcome
			continue
		}
		select {
		case results[i] = <-outcome:
		case <-waitCtx.Done():
			results[i] = onTimeout(items[i])
		}
	}
	return results
}

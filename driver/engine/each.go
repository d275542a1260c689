package engine

import (
	"context"
	"time"
)

const (
	// headStart is how long one volume's job may run before the next one's starts beside it.
	headStart = 50 * time.Millisecond

	// lateTime is how long jobs are waited for once their context has ended.
	lateTime = RollbackTime / 2
)

// forEach runs a job for each item, so that one that is slow or stuck holds up
// no other. It returns their results in order, with that of late for each job
// that has not ended in time. Such a job is left running.
func forEach[Item, Result any](ctx context.Context, items []Item, job, late func(Item) Result) []Result {
	outcomes := make([]chan Result, len(items))
	for i, item := range items {
		outcomes[i] = make(chan Result, 1)
		if ctx.Err() != nil {
			outcomes[i] <- late(item)
			continue
		}
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			outcomes[i] <- job(item)
		}()
		select {
		case <-ended:
		case <-time.After(headStart):
		}
	}

	patience, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lateTime, giveUp) })()
	results := make([]Result, len(items))
	for i, outcome := range outcomes {
		if len(outcome) > 0 {
			results[i] = <-outcome
			continue
		}
		select {
		case results[i] = <-outcome:
		case <-patience.Done():
			results[i] = late(items[i])
		}
	}
	return results
}

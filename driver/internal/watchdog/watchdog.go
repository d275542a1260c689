// Package watchdog ends a call in time, whatever it is waiting for.
package watchdog

import (
	"context"
	"fmt"
	"time"

	"stowage/driver/engine"
	"stowage/driver/host"
)

// Margin is the part of [engine.RollbackTime] that is kept for answering, logging and exiting.
const Margin = 500 * time.Millisecond

// Run gives op a context that ends after timeout, and then some time to roll
// back. If op is still stuck then, Run fails. The process is to exit under op,
// which the engine takes as it takes any kill.
func Run[Result any](ctx context.Context, timeout time.Duration, what string, op func(context.Context) (Result, error)) (Result, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return untilDone(ctx, what, op)
}

func untilDone[Result any](ctx context.Context, what string, op func(context.Context) (Result, error)) (Result, error) {
	patience, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(engine.RollbackTime-Margin, giveUp) })()

	var result, none Result
	var err error
	stuck := host.Within(patience, func() error {
		result, err = op(ctx)
		return nil
	})
	if stuck != nil {
		return none, fmt.Errorf("%s is stuck, perhaps on a frozen filesystem, a failing disk or a dead server: %w", what, ctx.Err())
	}
	return result, err
}

// Package watchdog makes a call end by its deadline, whatever it is blocked on.
package watchdog

import (
	"context"
	"fmt"
	"time"

	"stowage/driver/engine"
	"stowage/driver/host"
)

// Margin is the part of [engine.RollbackTime] that is reserved for replying, logging and exiting.
const Margin = 500 * time.Millisecond

// Run runs op with a context that ends after timeout, and then allows it some time to roll back. If op is still blocked
// after that, Run fails. The caller must then exit with op still running, which the engine tolerates like any other
// kill.
func Run[Result any](ctx context.Context, timeout time.Duration, what string, op func(context.Context) (Result, error)) (Result, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return untilDone(ctx, what, op)
}

func untilDone[Result any](ctx context.Context, what string, op func(context.Context) (Result, error)) (Result, error) {
	graceCtx, cancel := host.WithGracePeriod(ctx, engine.RollbackTime-Margin)
	defer cancel()

	var result, none Result
	var err error
	stuck := host.Within(graceCtx, func() error {
		result, err = op(ctx)
		return nil
	})
	if stuck != nil {
		return none, fmt.Errorf("%s is stuck, perhaps on a frozen filesystem, a failing disk or a dead server: %w", what, ctx.Err())
	}
	return result, err
}

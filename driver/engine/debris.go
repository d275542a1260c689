package engine

import (
	"context"
	"errors"
	"os"

	"stowage/backends"
)

func (h *held) untidyMark() string { return h.path(recordsDir, h.key, ".untidy") }

// untidily runs a step that leaves debris if it is killed, and leaves word for the
// next release. The call may never be repeated, or its repeat may find nothing left to do.
func (h *held) untidily(step func() error) error {
	if err := os.WriteFile(h.untidyMark(), nil, 0o600); err != nil {
		return err
	}
	err := step()
	return errors.Join(err, os.Remove(h.untidyMark()))
}

func (h *held) sweepAbandoned(ctx context.Context) error {
	if !exists(h.untidyMark()) {
		return nil
	}
	if err := h.sweep(ctx); err != nil {
		return err
	}
	return os.Remove(h.untidyMark())
}

func (h *held) sweep(ctx context.Context) error {
	if sweeper, ok := h.backend.(backends.Sweeper); ok {
		return sweeper.Sweep(ctx, h.key)
	}
	return nil
}

package engine

import (
	"context"
	"slices"

	"stowage/backends"
)

// setupOrder is the order in which a volume passes through its states.
var setupOrder = []backends.InitState{backends.Blank, backends.Formatting, backends.Formatted, backends.Ready}

// checkSetup refuses a state that only a newer Stowage knows, and in which the volume may not be fit to use.
func checkSetup(l backends.Labels) error {
	if !slices.Contains(setupOrder, l.Setup) {
		return backends.ErrConflict.Errorf("volume %q is in the state %s, which this Stowage does not know; install the newer Stowage again", l.Name, backends.Quote(string(l.Setup)))
	}
	return nil
}

// updateLabels applies a change to the labels that the storage has now, and
// leaves the result in v. Whatever change does, the volume never becomes newer
// than it was. Existing storage has no labels, so there only v changes.
func (h *held) updateLabels(ctx context.Context, v *backends.Volume, change func(*backends.Labels) error) error {
	var result backends.Labels
	forward := func(l *backends.Labels) error {
		before := *l
		if err := checkSetup(before); err != nil {
			return err
		}
		err := change(l)
		if slices.Index(setupOrder, l.Setup) < slices.Index(setupOrder, before.Setup) {
			l.Setup = before.Setup
		}
		l.Mounted = l.Mounted || before.Mounted
		result = *l
		return err
	}
	var err error
	if updater, ok := h.backend.(backends.LabelUpdater); ok && v.Existing == "" {
		err = updater.UpdateLabels(ctx, h.key, forward)
	} else {
		err = h.replaceLabels(ctx, *v, forward)
	}
	if err == nil {
		v.Labels = result
	}
	return err
}

// replaceLabels is updateLabels for storage that has only Relabel.
func (h *held) replaceLabels(ctx context.Context, v backends.Volume, change func(*backends.Labels) error) (err error) {
	if v.Existing != "" {
		return change(&v.Labels)
	}
	if v, err = h.backend.Lookup(ctx, h.key); err != nil {
		return err
	}
	before := v.Labels
	if err := change(&v.Labels); err != nil || v.Labels == before {
		return err
	}
	return h.backend.Relabel(ctx, h.key, v.Labels)
}

// setLabels is updateLabels for a change that cannot be refused. It spares the storage one that v shows to be made already.
func (h *held) setLabels(ctx context.Context, v *backends.Volume, change func(*backends.Labels)) error {
	trial := v.Labels
	if change(&trial); trial == v.Labels {
		return nil
	}
	return h.updateLabels(ctx, v, func(l *backends.Labels) error {
		change(l)
		return nil
	})
}

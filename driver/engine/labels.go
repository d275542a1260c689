package engine

import (
	"context"
	"slices"

	"stowage/backends"
)

// initStateOrder is the order in which a volume passes through its states.
var initStateOrder = []backends.InitState{backends.Blank, backends.Formatting, backends.Formatted, backends.Ready}

// checkInitState refuses a volume in a state that only a newer Stowage knows, because it may not be safe to use.
func checkInitState(l backends.Labels) error {
	if !slices.Contains(initStateOrder, l.Setup) {
		return backends.ErrConflict.Errorf("volume %q is in the state %s, which this Stowage does not know; install the newer Stowage again", l.Name, backends.Quote(string(l.Setup)))
	}
	return nil
}

// updateLabels applies change to the labels that the storage has now, and leaves the result in v. Whatever change does,
// the InitState never goes back and Mounted is never cleared, so that a used volume cannot look new. A pre-provisioned
// volume has no stored labels, so for that only v changes.
func (lv *lockedVolume) updateLabels(ctx context.Context, v *backends.Volume, change func(*backends.Labels) error) error {
	var result backends.Labels
	forward := func(l *backends.Labels) error {
		before := *l
		if err := checkInitState(before); err != nil {
			return err
		}
		err := change(l)
		if slices.Index(initStateOrder, l.Setup) < slices.Index(initStateOrder, before.Setup) {
			l.Setup = before.Setup
		}
		l.Mounted = l.Mounted || before.Mounted
		result = *l
		return err
	}
	var err error
	if updater, ok := lv.backend.(backends.LabelUpdater); ok && v.Existing == "" {
		err = updater.UpdateLabels(ctx, lv.key, forward)
	} else {
		err = lv.replaceLabels(ctx, *v, forward)
	}
	if err == nil {
		v.Labels = result
	}
	return err
}

// replaceLabels is the part of updateLabels for a pre-provisioned volume, or a backend that is not a LabelUpdater. It
// reads the labels and writes them back, with nothing to keep another node out in between.
func (lv *lockedVolume) replaceLabels(ctx context.Context, v backends.Volume, change func(*backends.Labels) error) (err error) {
	if v.Existing != "" {
		return change(&v.Labels)
	}
	if v, err = lv.backend.Lookup(ctx, lv.key); err != nil {
		return err
	}
	before := v.Labels
	if err := change(&v.Labels); err != nil || v.Labels == before {
		return err
	}
	return lv.backend.Relabel(ctx, lv.key, v.Labels)
}

// setLabels is updateLabels for a change that cannot fail. It does not contact the storage if the change would make no
// difference to v.
func (lv *lockedVolume) setLabels(ctx context.Context, v *backends.Volume, change func(*backends.Labels)) error {
	trial := v.Labels
	if change(&trial); trial == v.Labels {
		return nil
	}
	return lv.updateLabels(ctx, v, func(l *backends.Labels) error {
		change(l)
		return nil
	})
}

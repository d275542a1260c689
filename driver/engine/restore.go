package engine

import (
	"context"
	"errors"

	"stowage/backends"
)

// forCreate checks a request to Create. The name may be that of an inline volume, NAMESPACE/NAME, only if the volume is
// to be a copy of something.
func (e *Engine) forCreate(r Request) (Request, error) {
	if !isInline(r.Name) || r.FromSnapshot == "" && r.FromVolume == "" {
		return r, r.check()
	}
	return e.asInline(r)
}

// checkExisting decides whether Create may return a volume that already exists.
func checkExisting(v backends.Volume, s backends.Spec) error {
	if name := v.Labels.Name; isInline(name) && v.Labels.Origin != s.Labels.Origin {
		return backends.ErrConflict.Errorf("the inline volume %[1]q exists; put it back with `stowage snapshot rollback SNAPSHOT`, or remove it first with `stowage rm %[1]s`", name)
	}
	return v.Satisfies(s)
}

// checkNotMeantInline refuses a copy with a plain name if the caller seems to be restoring a pod's inline volume. The
// pod would mount NAMESPACE/NAME, and would never see the copy.
func (e *Engine) checkNotMeantInline(ctx context.Context, r Request, origin string) error {
	if r.Namespace == "" || IsPV(r.Name) || isInline(r.Name) {
		return nil
	}
	inline := r.Namespace + "/" + r.Name
	source, err := e.lookup(ctx, origin)
	if err != nil {
		return err
	}
	if !isSnapshot(origin) || source.Labels.Origin != inline {
		if _, err := e.lookup(ctx, inline); errors.Is(err, backends.ErrNotFound) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return backends.ErrConflict.Errorf(`a pod with the inline volume %[1]q would not get this copy, but %[2]q; to restore that, give "name": %[2]q, and otherwise use another name`, r.Name, inline)
}

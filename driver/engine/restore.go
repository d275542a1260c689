package engine

import (
	"context"
	"errors"

	"stowage/backends"
)

// forCreate checks a request to Create, which alone may name an inline volume, as NAMESPACE/NAME, to make it as a copy.
func (e *Engine) forCreate(r Request) (Request, error) {
	if !isInline(r.Name) || r.FromSnapshot == "" && r.FromVolume == "" {
		return r, r.check()
	}
	return e.asInline(r)
}

// checkExisting is for a Create that finds its volume there.
func checkExisting(v backends.Volume, s backends.Spec) error {
	if name := v.Labels.Name; isInline(name) && v.Labels.Origin != s.Labels.Origin {
		return backends.ErrConflict.Errorf("the inline volume %[1]q exists; put it back with `stowage snapshot rollback SNAPSHOT`, or remove it first with `stowage rm %[1]s`", name)
	}
	return v.Satisfies(s)
}

// checkNotMeantInline refuses a copy with a plain name that looks meant for a pod's inline volume, and that the pod would never get.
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

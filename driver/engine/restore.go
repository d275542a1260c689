package engine

import (
	"context"
	"errors"
	"strings"

	"stowage/backends"
	"stowage/driver/pool"
)

// forCreate checks a request to Create, which alone may name an inline volume, as NAMESPACE/NAME, to make it as a copy.
func (e *Engine) forCreate(r Request) (Request, error) {
	namespace, name, found := strings.Cut(r.Name, "/")
	if !found || !pool.IsDNSLabel(namespace) || r.FromSnapshot == "" && r.FromVolume == "" {
		return r, r.check()
	}
	switch {
	case !pool.IsDNSLabel(name):
		return r, backends.ErrInvalid.Errorf("no pod could name the inline volume %s; write NAMESPACE/NAME, with the name that the pod gives it", backends.Quote(r.Name))
	case r.Namespace != "" && r.Namespace != namespace:
		return r, backends.ErrInvalid.Errorf("the inline volume %q belongs to namespace %q; remove the option namespace", r.Name, namespace)
	case r.Pod != nil || r.Claim != "":
		return r, backends.ErrDenied.Errorf("only a person can restore an inline volume; leave out the keys that come from Kubernetes")
	case !e.pool.Inline.Admits(namespace):
		return r, backends.ErrDenied.Errorf("pool %q allows no inline volumes in namespace %q; add it to inline.namespaces in pool.yaml", e.pool.Name, namespace)
	}
	r.Namespace = namespace
	return r, nil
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

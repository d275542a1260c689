package engine

import (
	"context"

	"stowage/backends"
)

// access is what one call may do with the volume that it names.
type access struct {
	fullName string

	// size, unless zero, is what the call may create the volume with, or grow it to.
	size int64

	// owner is the namespace of a new volume or, with mustOwn, of the caller.
	owner   string
	mustOwn bool

	ephemeral bool
	stageOnly bool
}

// accessFor decides who may mount what. A pod's author chooses every option,
// so it rests on the two things that the author cannot forge: the pod's
// namespace, and a dot in the name.
func (e *Engine) accessFor(r Request) (access, error) {
	if err := r.check(); err != nil {
		return access{}, err
	}
	isInline := r.Pod != nil && !IsPV(r.Name) && r.Size > 0
	switch {
	case r.Ephemeral && !isInline:
		return access{}, backends.ErrInvalid.Errorf("only a pod's inline volume, with a size, can be ephemeral; add size, or remove ephemeral")
	case r.Existing != "" && r.Pod != nil && !IsPV(r.Name):
		return access{}, backends.ErrDenied.Errorf("only a PersistentVolume with a dot in its name may name existing storage")
	case r.Existing != "":
		return access{fullName: r.FullName()}, nil
	case r.Pod == nil:
		return access{fullName: r.Name, size: r.Size, owner: r.Namespace}, nil
	case IsPV(r.Name):
		// Never created here: an empty volume on the wrong node looks like data loss.
		return access{fullName: r.Name}, nil
	case r.Namespace != "" && r.Namespace != r.Pod.Namespace:
		return access{}, backends.ErrDenied.Errorf("a pod in namespace %q cannot act for %q; remove the option namespace", r.Pod.Namespace, r.Namespace)
	case !isInline:
		return access{fullName: r.Name, owner: r.Pod.Namespace, mustOwn: true}, nil
	case !e.pool.Inline.Admits(r.Pod.Namespace):
		return access{}, backends.ErrDenied.Errorf("pool %q allows no inline volumes in namespace %q; use a claim, or add it to inline.namespaces in pool.yaml", e.pool.Name, r.Pod.Namespace)
	}
	a := access{fullName: r.Pod.Namespace + "/" + r.Name, size: r.Size, owner: r.Pod.Namespace, ephemeral: r.Ephemeral}
	if r.Ephemeral {
		if CheckName(r.Pod.UID) != nil {
			return access{}, backends.ErrInvalid.Errorf("an ephemeral volume needs the uid of its pod, and %s is not one", backends.Quote(r.Pod.UID))
		}
		a.fullName += "/" + r.Pod.UID
	}
	return a, nil
}

func (r Request) check() error {
	if err := CheckName(r.Name); err != nil {
		return err
	}
	if r.Pod != nil {
		if err := checkNamespace(r.Pod.Namespace); err != nil {
			return err
		}
	}
	if r.Namespace != "" {
		return checkNamespace(r.Namespace)
	}
	return nil
}

// admit keeps a plain name to one namespace. The error does not say which.
func (a access) admit(l backends.Labels) error {
	unclaimed := l.Owner == "" && !l.Mounted
	if !a.mustOwn || l.Owner == a.owner || unclaimed {
		return nil
	}
	return backends.ErrDenied.Errorf("volume %[1]q does not belong to namespace %[2]q; root on the node can hand it over with `stowage grant %[1]s %[2]s`", a.fullName, a.owner)
}

// claim is the change to the labels that a mount makes, if it is admitted.
func (a access) claim(l *backends.Labels) error {
	if err := a.admit(*l); err != nil {
		return err
	}
	// Staging precedes the first pod, which must still be able to claim the volume.
	l.Mounted = l.Mounted || !a.stageOnly
	if a.mustOwn {
		l.Owner = a.owner
	}
	return nil
}

// Grant makes a namespace the owner of a provisioned volume with a plain name.
// Mounts that exist stay.
func (e *Engine) Grant(ctx context.Context, name, namespace string) error {
	if err := checkFullName(name); err != nil {
		return err
	}
	if err := checkNamespace(namespace); err != nil {
		return err
	}
	if isInline(name) {
		return backends.ErrInvalid.Errorf("%q is an inline volume, which stays private to its namespace", name)
	}
	if IsPV(name) || isBorrowed(name) {
		return backends.ErrInvalid.Errorf("only its PersistentVolume reaches %q; bind that to a claim in %q", name, namespace)
	}
	return e.change(ctx, e.keyOf(name), func(ctx context.Context, h *held) error {
		v, err := h.lookup(ctx, name)
		if err != nil {
			return err
		}
		return h.setLabels(ctx, &v, func(l *backends.Labels) { l.Owner = namespace })
	})
}

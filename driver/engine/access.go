package engine

import (
	"context"

	"stowage/backends"
)

// access is what one call is allowed to do with the volume that it names. accessFor derives it from the request.
type access struct {
	fullName string

	// size is the size that the call may create the volume with, or grow it to. Zero allows neither.
	size int64

	// owner is the namespace that a new volume will belong to. If mustOwn is set, it is the caller's namespace, and an
	// existing volume must belong to it too.
	owner   string
	mustOwn bool

	ephemeral bool
	stageOnly bool
}

// accessFor decides which volume a request refers to, and what the caller may do with it. A pod's author controls every
// option, so the decision rests on the two things that the author cannot forge: the pod's namespace, and a dot in the
// volume's name, which only a PersistentVolume can have.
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
		// A mount never creates a PV's volume, because an empty volume on the wrong node would look like data loss.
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

// checkOwner returns ErrDenied if a volume with a plain name belongs to another namespace. A volume that has no owner
// and has never been mounted is open to any namespace. The error does not reveal the owner.
func (a access) checkOwner(l backends.Labels) error {
	unclaimed := l.Owner == "" && !l.Mounted
	if !a.mustOwn || l.Owner == a.owner || unclaimed {
		return nil
	}
	return backends.ErrDenied.Errorf("volume %[1]q does not belong to namespace %[2]q; root on the node can hand it over with `stowage grant %[1]s %[2]s`", a.fullName, a.owner)
}

// takeOwnership checks the owner, and then marks the volume as used and as belonging to the caller's namespace.
func (a access) takeOwnership(l *backends.Labels) error {
	if err := a.checkOwner(*l); err != nil {
		return err
	}
	// Stage runs before the first pod's mount. It must not mark the volume as used, or that pod could not take
	// ownership of it.
	l.Mounted = l.Mounted || !a.stageOnly
	if a.mustOwn {
		l.Owner = a.owner
	}
	return nil
}

// Grant makes a namespace the owner of a provisioned volume with a plain name. Existing mounts are not affected.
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
	if IsPV(name) || isPreProvisioned(name) {
		return backends.ErrInvalid.Errorf("only its PersistentVolume reaches %q; bind that to a claim in %q", name, namespace)
	}
	return e.withLockAndRelease(ctx, e.keyOf(name), func(ctx context.Context, lv *lockedVolume) error {
		v, err := lv.lookup(ctx, name)
		if err != nil {
			return err
		}
		return lv.setLabels(ctx, &v, func(l *backends.Labels) { l.Owner = namespace })
	})
}

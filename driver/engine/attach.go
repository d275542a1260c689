package engine

import (
	"context"
	"errors"

	"stowage/backends"
)

// withAttacher looks a volume up and runs op on it under its lock. It fails if the backend is not an Attacher.
func (e *Engine) withAttacher(ctx context.Context, name string, op func(context.Context, *lockedVolume, backends.Attacher, backends.Volume) error) error {
	attacher, ok := e.backend.(backends.Attacher)
	if !ok {
		return backends.ErrInvalid.Errorf("the backend %s has no devices to attach", e.pool.Kind.Name)
	}
	if err := checkFullName(name); err != nil {
		return err
	}
	return e.forController().withLockAndRelease(ctx, e.keyOf(name), func(ctx context.Context, lv *lockedVolume) error {
		v, err := lv.lookup(ctx, name)
		if err != nil {
			return err
		}
		return op(ctx, lv, attacher, v)
	})
}

// Attach presents a volume's device to a node, until Detach.
func (e *Engine) Attach(ctx context.Context, r Request, node string) (device string, err error) {
	if err := checkNode(node); err != nil {
		return "", err
	}
	err = e.withAttacher(ctx, r.FullName(), func(ctx context.Context, lv *lockedVolume, a backends.Attacher, v backends.Volume) error {
		if aliaser, ok := e.backend.(backends.Aliaser); ok && v.Existing != "" {
			if err := aliaser.Alias(ctx, v, e.keyOf(r.Name)); err != nil {
				return err
			}
		}
		return lv.withDirtyMark(func() (err error) {
			device, err = a.Attach(ctx, v, node)
			return err
		})
	})
	return device, err
}

// AwaitDevice returns the device of a volume that is attached to this node.
func (e *Engine) AwaitDevice(ctx context.Context, name string) (device string, err error) {
	err = e.withAttacher(ctx, name, func(ctx context.Context, _ *lockedVolume, a backends.Attacher, v backends.Volume) (err error) {
		device, err = a.AwaitDevice(ctx, v)
		return err
	})
	return device, err
}

// IsAttached reports whether a volume is attached to a node. It returns false for a volume that does not exist.
func (e *Engine) IsAttached(ctx context.Context, name, node string) (attached bool, err error) {
	err = e.ifAttached(ctx, name, node, func(context.Context, *lockedVolume, backends.Attacher, backends.Volume) error {
		attached = true
		return nil
	})
	return attached, err
}

// Detach undoes Attach, and returns ErrInUse if the volume is still mounted. It succeeds if the volume is missing, or
// is not attached to the node.
func (e *Engine) Detach(ctx context.Context, name, node string) error {
	return e.ifAttached(ctx, name, node, func(ctx context.Context, lv *lockedVolume, a backends.Attacher, v backends.Volume) error {
		if err := lv.requireUnused(ctx); err != nil {
			return err
		}
		return lv.withDirtyMark(func() error { return a.Detach(ctx, v, node) })
	})
}

// ifAttached runs op if the volume exists and is attached to the node. Kubernetes passes only a PV's name here, so a
// name that is not found is also tried as the alias of a pre-provisioned volume.
func (e *Engine) ifAttached(ctx context.Context, name, node string, op func(context.Context, *lockedVolume, backends.Attacher, backends.Volume) error) error {
	if err := checkNode(node); err != nil {
		return err
	}
	if e.pool.Kind.AttachesRemotely {
		node = backends.InstanceOf(node)
	}
	onNode := func(ctx context.Context, lv *lockedVolume, a backends.Attacher, v backends.Volume) error {
		if attached, err := isAttachedTo(ctx, a, v, node); !attached {
			return err
		}
		return op(ctx, lv, a, v)
	}
	err := e.withAttacher(ctx, name, onNode)
	if aliaser, ok := e.backend.(backends.Aliaser); ok && errors.Is(err, backends.ErrNotFound) {
		var existing string
		if existing, err = aliaser.Resolve(ctx, e.keyOf(name)); existing != "" {
			err = e.withAttacher(ctx, preProvisionedPrefix+existing, onNode)
		}
	}
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}

func isAttachedTo(ctx context.Context, a backends.Attacher, v backends.Volume, node string) (bool, error) {
	if checker, ok := a.(backends.AttachmentChecker); ok {
		return checker.IsAttachedTo(ctx, v, node)
	}
	owner, err := a.AttachedTo(ctx, v)
	return owner == node, err
}

// TakeOver frees a volume that a dead node still holds, after fencing that node so that it can never write to the
// volume again. It returns the node's name, or "" if no node held the volume.
func (e *Engine) TakeOver(ctx context.Context, fullName string) (node string, err error) {
	fencer, ok := e.backend.(backends.Fencer)
	if !ok {
		return "", backends.ErrInvalid.Errorf("the backend %s takes no lock that a dead node could leave behind", e.pool.Kind.Name)
	}
	if err := checkFullName(fullName); err != nil {
		return "", err
	}
	err = e.withLockAndRelease(ctx, e.keyOf(fullName), func(ctx context.Context, lv *lockedVolume) error {
		if err := lv.requireUnused(ctx); err != nil {
			return err
		}
		v, err := lv.find(ctx, fullName) // not lookup, since the dead node may have been importing it
		if err == nil {
			node, err = fencer.Evict(ctx, v)
		}
		return err
	})
	return node, err
}

func checkNode(node string) error {
	if CheckName(node) != nil {
		return backends.ErrInvalid.Errorf("the node's name is missing or malformed; give it as `kubectl get nodes` shows it")
	}
	return nil
}

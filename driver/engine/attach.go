package engine

import (
	"context"
	"errors"

	"stowage/backends"
)

// attaching runs op on a volume under its lock.
func (e *Engine) attaching(ctx context.Context, name string, op func(context.Context, *held, backends.Attacher, backends.Volume) error) error {
	attacher, ok := e.backend.(backends.Attacher)
	if !ok {
		return backends.ErrInvalid.Errorf("the backend %s has no devices to attach", e.pool.Kind.Name)
	}
	if err := checkFullName(name); err != nil {
		return err
	}
	return e.fromAnywhere().change(ctx, e.keyOf(name), func(ctx context.Context, h *held) error {
		v, err := h.lookup(ctx, name)
		if err != nil {
			return err
		}
		return op(ctx, h, attacher, v)
	})
}

// Attach presents a volume's device to a node, until Detach.
func (e *Engine) Attach(ctx context.Context, r Request, node string) (device string, err error) {
	if err := checkNode(node); err != nil {
		return "", err
	}
	err = e.attaching(ctx, r.FullName(), func(ctx context.Context, h *held, a backends.Attacher, v backends.Volume) error {
		if aliaser, ok := e.backend.(backends.Aliaser); ok && v.Existing != "" {
			if err := aliaser.Alias(ctx, v, e.keyOf(r.Name)); err != nil {
				return err
			}
		}
		return h.untidily(func() (err error) {
			device, err = a.Attach(ctx, v, node)
			return err
		})
	})
	return device, err
}

// AwaitDevice returns the device of a volume that is attached to this node.
func (e *Engine) AwaitDevice(ctx context.Context, name string) (device string, err error) {
	err = e.attaching(ctx, name, func(ctx context.Context, _ *held, a backends.Attacher, v backends.Volume) (err error) {
		device, err = a.AwaitDevice(ctx, v)
		return err
	})
	return device, err
}

// IsAttached is false for a volume that does not exist.
func (e *Engine) IsAttached(ctx context.Context, name, node string) (attached bool, err error) {
	err = e.ifAttached(ctx, name, node, func(context.Context, *held, backends.Attacher, backends.Volume) error {
		attached = true
		return nil
	})
	return attached, err
}

// Detach undoes Attach, unless the volume is mounted. A volume that is missing,
// or is not attached to this node, is success.
func (e *Engine) Detach(ctx context.Context, name, node string) error {
	return e.ifAttached(ctx, name, node, func(ctx context.Context, h *held, a backends.Attacher, v backends.Volume) error {
		if err := h.requireUnused(ctx); err != nil {
			return err
		}
		return h.untidily(func() error { return a.Detach(ctx, v, node) })
	})
}

func (e *Engine) ifAttached(ctx context.Context, name, node string, op func(context.Context, *held, backends.Attacher, backends.Volume) error) error {
	if err := checkNode(node); err != nil {
		return err
	}
	if e.pool.Kind.AttachesRemotely {
		node = backends.InstanceOf(node)
	}
	onNode := func(ctx context.Context, h *held, a backends.Attacher, v backends.Volume) error {
		if attached, err := isAttachedTo(ctx, a, v, node); !attached {
			return err
		}
		return op(ctx, h, a, v)
	}
	err := e.attaching(ctx, name, onNode)
	if aliaser, ok := e.backend.(backends.Aliaser); ok && errors.Is(err, backends.ErrNotFound) {
		var existing string
		if existing, err = aliaser.Resolve(ctx, e.keyOf(name)); existing != "" {
			err = e.attaching(ctx, borrowedPrefix+existing, onNode)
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
	holder, err := a.AttachedTo(ctx, v)
	return holder == node, err
}

// TakeOver frees a volume from a node that is dead, having made sure that the
// node can never write to it again. It returns that node, if there was one.
func (e *Engine) TakeOver(ctx context.Context, fullName string) (node string, err error) {
	fencer, ok := e.backend.(backends.Fencer)
	if !ok {
		return "", backends.ErrInvalid.Errorf("the backend %s keeps no hold that a dead node could leave behind", e.pool.Kind.Name)
	}
	if err := checkFullName(fullName); err != nil {
		return "", err
	}
	err = e.change(ctx, e.keyOf(fullName), func(ctx context.Context, h *held) error {
		if err := h.requireUnused(ctx); err != nil {
			return err
		}
		v, err := h.find(ctx, fullName) // a dead node may have been importing it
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

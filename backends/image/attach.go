package image

import (
	"context"
	"os"

	"stowage/backends"
	"stowage/driver/host"
)

const attachmentFile = "attachment.json"

// attachment records an explicit attach. It outlives a reboot, as a cloud disk's attachment does, and the next
// AwaitDevice sets the loop device up again.
type attachment struct {
	host.Versioned
	Node string `json:"node"`
}

func (b backend) attachedTo(key string) (string, error) {
	var a attachment
	err := host.ReadDocument(b.Path(key, attachmentFile), &a)
	return a.Node, host.IgnoreMissing(err)
}

func (b backend) AttachedTo(_ context.Context, v backends.Volume) (string, error) {
	return b.attachedTo(v.Key)
}

func (b backend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	switch holder, err := b.attachedTo(v.Key); {
	case err != nil:
		return "", err
	case holder == node:
		return b.AwaitDevice(ctx, v)
	case holder != "":
		return "", backends.ErrInUse.Errorf("volume %q is attached to node %q; detach it there first", v.Labels.Name, holder)
	}
	if err := host.WriteDocument(b.Path(v.Key, attachmentFile), &attachment{Node: node}); err != nil {
		return "", err
	}
	if err := host.Sync(b.Path(v.Key, "")); err != nil {
		return "", err
	}
	device, err := b.AwaitDevice(ctx, v)
	if err != nil {
		_ = b.Detach(context.WithoutCancel(ctx), v, node) // if this fails too, the caller's detach does it
	}
	return device, err
}

func (b backend) AwaitDevice(ctx context.Context, v backends.Volume) (string, error) {
	if node, err := b.attachedTo(v.Key); err != nil {
		return "", err
	} else if node == "" {
		return "", backends.ErrNotFound.Errorf("volume %q is not attached; call attach first, on the node that holds it", v.Labels.Name)
	}
	image, device, err := b.openImage(ctx, v.Key)
	if err != nil {
		return "", err
	}
	defer image.Close()
	defer device.Close()
	return device.Name(), device.SetAutoclear(false)
}

func (b backend) Detach(ctx context.Context, v backends.Volume, _ string) error {
	if err := b.withImage(v.Key, func(image *os.File) error { return removeLoop(ctx, image) }); err != nil {
		return err
	}
	if err := os.Remove(b.Path(v.Key, attachmentFile)); err != nil {
		return host.IgnoreMissing(err)
	}
	return host.Sync(b.Path(v.Key, ""))
}

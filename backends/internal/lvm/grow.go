package lvm

import (
	"context"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// Grow keeps a volume thick or thin as it was made, whatever the pool says now.
func (b *backend) Grow(ctx context.Context, v backends.Volume, size int64) (_ backends.Volume, err error) {
	g, err := b.readWithoutDrafts(ctx, v.Key)
	if err != nil {
		return v, err
	}
	lv := g.find(nameOf(v))
	if lv == nil {
		return v, backends.ErrNotFound.Errorf("the logical volume %s has just been removed", b.path(nameOf(v)))
	}
	size = max(backends.RoundUp(size, g.extentSize), lv.size)
	if size > lv.size {
		defer b.sweepIfFailed(ctx, v.Key, &err)
		// Existing storage that holds a filesystem today may be given out raw tomorrow.
		if err := b.extend(ctx, g, lv, v.Key, size, v.Labels.IsBlock() || v.Existing != ""); err != nil {
			return v, err
		}
	}
	if err := b.requireSize(ctx, lv.name, size); err != nil {
		return v, err
	}
	v.Size = size
	return v, nil
}

func (b *backend) extend(ctx context.Context, g *group, lv *logicalVolume, key string, size int64, isRaw bool) error {
	need := size - lv.size
	if lv.thinPool != "" {
		need = size
	}
	if err := b.checkRoom(ctx, g, lv.thinPool, need, isRaw); err != nil {
		return err
	}
	args := []string{"--size", sizeArgument(size), b.path(lv.name)}
	if isRaw && lv.thinPool == "" {
		extents, err := b.zeroFreeExtents(ctx, namePrefix+key+scratchSuffix, need)
		if err != nil {
			return err
		}
		args = append(args, extents...)
	}
	return b.change(ctx, "lvextend", args...)
}

// zeroFreeExtents returns free extents that it has just zeroed, each range as DISK:FIRST-LAST.
// A pod can read its device's new part from the instant that lvextend adds it, so that part must be clean before.
func (b *backend) zeroFreeExtents(ctx context.Context, scratch string, size int64) (extents []string, err error) {
	device, err := b.createThick(ctx, scratch, size, false)
	if err != nil {
		return nil, err
	}
	if err := zero(ctx, device, 0, size); err != nil {
		return nil, err
	}
	rows, err := b.report(ctx, "lvs", "--segments", "--options", "seg_pe_ranges", b.path(scratch))
	if err != nil {
		return nil, err
	}
	for _, segment := range append(rows["seg"], rows["lv"]...) { // the name of the rows differs between versions
		extents = append(extents, strings.Fields(segment["seg_pe_ranges"])...)
	}
	if len(extents) == 0 {
		return nil, notDone("said where " + b.path(scratch) + " is")
	}
	host.Checkpoint("zeroed")
	// What a disk returns after a discard need not be zeros. If another volume takes the extents now, lvextend fails.
	return extents, b.changeWith(ctx, "devices/issue_discards=0", "lvremove", "--yes", b.path(scratch))
}

// requireSize brings the device up to the metadata, which an lvextend that was killed has changed first.
func (b *backend) requireSize(ctx context.Context, name string, size int64) error {
	device, err := b.activate(ctx, name)
	if err != nil {
		return err
	}
	if has, err := host.DeviceSize(device); err != nil || has >= size {
		return err
	}
	if err := b.refresh(ctx, name); err != nil {
		return err
	}
	if has, err := host.DeviceSize(device); err != nil || has >= size {
		return err
	}
	return notDone("grown " + b.path(name))
}

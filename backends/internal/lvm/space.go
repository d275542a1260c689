package lvm

import (
	"context"
	"strconv"

	"stowage/backends"
)

// A thin pool takes no new volumes once so much of its data or its metadata is
// in use. The rest is for those that it has, which get I/O errors when either is full.
const (
	dataLimit     = 0.9
	metadataLimit = 0.8
)

// thinPool is a thin pool as the kernel has it now.
type thinPool struct {
	// path is GROUP/NAME.
	path string
	size int64

	// data and metadata are the shares that are in use, from 0 to 1.
	data, metadata float64

	// zeroes is set if it clears a block before a volume gets it.
	zeroes bool

	// health is empty, or lvm's word for what is wrong.
	health string
}

// readThinPool activates the pool if need be, since only the kernel knows how full it is.
func (b *backend) readThinPool(ctx context.Context, g *group, name string) (p thinPool, err error) {
	lv := g.find(name)
	if lv == nil || !lv.isPool {
		return p, backends.ErrUnavailable.Errorf("volume group %q has no thin pool %q; correct thinPool in pool.yaml, or run `lvcreate --type thin-pool --name %[2]s --size SIZE %[1]s`", b.group, name)
	}
	p = thinPool{path: b.path(name), size: lv.size}
	for _, mayActivate := range []bool{true, false} {
		rows, err := b.report(ctx, "lvs", "--options", "data_percent,metadata_percent,zero,lv_health_status", p.path)
		if err != nil {
			return p, err
		}
		for _, r := range rows["lv"] {
			data, dataErr := strconv.ParseFloat(r["data_percent"], 64)
			metadata, metadataErr := strconv.ParseFloat(r["metadata_percent"], 64)
			p.data, p.metadata, p.zeroes, p.health = data/100, metadata/100, r["zero"] == "1", r["lv_health_status"]
			if dataErr == nil && metadataErr == nil || p.health != "" {
				return p, nil
			}
		}
		if mayActivate {
			if err := b.change(ctx, "lvchange", "--activate", "y", "--ignoreactivationskip", p.path); err != nil {
				return p, err
			}
		}
	}
	return p, backends.ErrUnavailable.Errorf("lvm cannot tell how full the thin pool %s is; see `lvs %[1]s` and dmesg", p.path)
}

// largest is the size of the largest volume, which could be filled if it were the only one.
func (p *thinPool) largest() int64 { return int64(float64(p.size) * dataLimit) }

func (p *thinPool) free() int64 { return p.largest() - int64(float64(p.size)*p.data) }

// checkOpen says why the pool takes no new volumes, if it does not.
func (p *thinPool) checkOpen() error {
	switch {
	case p.health != "" && p.health != "out_of_data":
		return backends.ErrUnavailable.Errorf("the thin pool %s is in the state %q; see dmesg, and lvmthin(7) on its repair", p.path, p.health)
	case p.data >= dataLimit || p.health != "":
		return backends.ErrNoSpace.Errorf("the thin pool %s has used %.0f%% of its data space, and takes nothing new from %.0f%%; remove volumes or snapshots, run fstrim in them, or run `lvextend --size +SIZE %[1]s`",
			p.path, 100*p.data, 100*dataLimit)
	case p.metadata >= metadataLimit:
		return backends.ErrNoSpace.Errorf("the thin pool %s has used %.0f%% of its metadata space, and takes nothing new from %.0f%%; remove snapshots, or run `lvextend --poolmetadatasize +SIZE %[1]s`",
			p.path, 100*p.metadata, 100*metadataLimit)
	}
	return nil
}

// checkRoom is for size more bytes of thick volumes or, given a thin pool, for a volume of that size in it.
func (b *backend) checkRoom(ctx context.Context, g *group, thinPoolName string, size int64, isRaw bool) error {
	if err := g.checkWhole(); err != nil {
		return err
	}
	if thinPoolName == "" {
		if size > g.free {
			return backends.ErrNoSpace.Errorf("%s is needed, but volume group %q has only %s free; ask for less, remove volumes, or add a disk with vgextend",
				backends.FormatSize(size), b.group, backends.FormatSize(g.free))
		}
		return nil
	}
	p, err := b.readThinPool(ctx, g, thinPoolName)
	switch {
	case err != nil:
		return err
	case isRaw && !p.zeroes:
		return backends.ErrInvalid.Errorf("the thin pool %s does not zero its blocks, so a raw block volume would show other volumes' data; run `lvchange --zero y %[1]s`", p.path)
	case size > p.largest():
		return backends.ErrNoSpace.Errorf("a volume of %s could never be filled, since the thin pool %s has %s to give; ask for less, or extend the pool",
			backends.FormatSize(size), p.path, backends.FormatSize(p.largest()))
	}
	return p.checkOpen()
}

// checkRoomForCopy is for a copy into the thin pool, which takes its space at once.
func (b *backend) checkRoomForCopy(ctx context.Context, g *group, size int64) error {
	p, err := b.readThinPool(ctx, g, b.thinPool)
	if err == nil && size > p.free() {
		return backends.ErrNoSpace.Errorf("the copy needs %s, but the thin pool %s has only %s to give; remove volumes, or extend the pool",
			backends.FormatSize(size), p.path, backends.FormatSize(max(p.free(), 0)))
	}
	return err
}

func (b *backend) Space(ctx context.Context) (backends.Space, error) {
	g, err := b.readGroup(ctx)
	if err == nil {
		err = g.checkWhole()
	}
	if err != nil {
		return backends.Space{}, err
	}
	if b.thinPool == "" {
		return backends.Space{Total: g.size, Free: g.free, Storage: "lvm:" + b.group}, nil
	}
	p, err := b.readThinPool(ctx, g, b.thinPool)
	space := backends.Space{Total: p.size, Storage: "lvm:" + p.path, ThinData: p.data, ThinMetadata: p.metadata}
	if err == nil && p.checkOpen() == nil {
		space.Free, space.Largest = p.free(), p.largest()
	}
	return space, err
}

package lvm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// warningMargin is how far below a thin pool's limits doctor begins to warn.
const warningMargin = 0.1

// ExamineNode leaves a group that cannot be read to the engine, which finds that when it lists the volumes.
func (b *backend) ExamineNode(ctx context.Context) []backends.Finding {
	findings := append(host.NeedTools(backends.Fault, "lvm"), host.NeedDevice("/dev/mapper/control", "dm_mod")...)
	g, err := b.readGroup(ctx)
	if err != nil {
		return findings
	}
	if err := g.checkWhole(); err != nil {
		return append(findings, backends.Trouble("storage", b.group, err, "until then, only volumes that lie wholly on the other disks can be mounted")...)
	}
	return slices.Concat(findings, b.examineThinPool(ctx, g), examineNested(ctx))
}

func (b *backend) examineThinPool(ctx context.Context, g *group) (findings []backends.Finding) {
	if b.thinPool == "" {
		return nil
	}
	p, err := b.readThinPool(ctx, g, b.thinPool)
	if err != nil {
		return nil // the engine finds it when it measures the pool
	}
	findings = backends.Trouble("thin-pool", p.path, p.checkOpen(), "act soon: its volumes get I/O errors once it is full")
	if findings == nil && (p.data >= dataLimit-warningMargin || p.metadata >= metadataLimit-warningMargin) {
		findings = append(findings, backends.Finding{
			Check: "thin-pool", Subject: p.path, Severity: backends.Warning,
			Problem: fmt.Sprintf("it has used %.0f%% of its data space and %.0f%% of its metadata space", 100*p.data, 100*p.metadata),
			Remedy:  "remove volumes or snapshots, or extend it with `lvextend --size` or `lvextend --poolmetadatasize`",
		})
	}
	if !p.zeroes {
		findings = append(findings, backends.Finding{
			Check: "thin-zeroing", Subject: p.path, Severity: backends.Warning,
			Problem: "it does not zero its blocks, so new raw block volumes are refused, and any that it has can read other volumes' old data",
			Remedy:  "run `lvchange --zero y " + p.path + "`",
		})
	}
	return findings
}

// examineNested asks lvm without Stowage's filter, to learn what the node's own commands and udev rules see.
func examineNested(ctx context.Context) (findings []backends.Finding) {
	rows, _ := runReport(ctx, "", "pvs", "--options", "pv_name") // other groups' troubles are not the pool's
	loops := loopsOnDevices()
	for _, pv := range rows["pv"] {
		if name := pv["pv_name"]; slices.Contains(loops, name) || strings.Contains(name, namePrefix) {
			findings = append(findings, backends.Finding{
				Check: "nested-lvm", Subject: name, Severity: backends.Warning,
				Problem: "it is a pod's raw block volume, and the node's lvm takes it for one of its own physical volumes",
				Remedy:  `in lvm.conf, set use_devicesfile, or add "r|^/dev/loop|" to global_filter, and leave scan_lvs off`,
			})
		}
	}
	return findings
}

// ExamineVolume reads only the superblock, so it finds the damage that is already known.
func (b *backend) ExamineVolume(_ context.Context, v backends.Volume) []backends.Finding {
	name, l := nameOf(v), v.Labels
	d, isActive := b.findDevice(name)
	if !isActive {
		return nil
	}
	if d.isSuspended() {
		return []backends.Finding{{
			Check: "volumes", Subject: l.Name, Severity: backends.Fault,
			Problem: "its device is suspended, so its I/O waits; an lvm command may have been killed", Remedy: "run `lvchange --refresh " + b.path(name) + "`",
			Fix: func(ctx context.Context) error { return b.refresh(ctx, name) },
		}}
	}
	if l.IsBlock() || l.Resizing != 0 {
		return nil
	}
	super, err := b.superblock(v)
	if err == nil && (super.FSType != l.FSType || super.HasErrors) {
		err = errors.New("its filesystem has errors, or has lost its superblock")
	}
	return backends.Trouble("filesystem", l.Name, err, "stop its pods, take a snapshot, and run e2fsck or xfs_repair on "+d.path())
}

package rbd

import (
	"context"
	"slices"

	"stowage/backends"
	"stowage/driver/host"
)

func (b backend) ExamineNode(context.Context) []backends.Finding {
	findings := host.NeedTools(backends.Fault, "rbd", "rados", "ceph")
	switch b.Settings["mapper"] {
	case "nbd":
		return slices.Concat(findings, host.NeedTools(backends.Fault, "rbd-nbd"), host.NeedModule(backends.Fault, "nbd"))
	case "fuse":
		return slices.Concat(findings, host.NeedTools(backends.Fault, "rbd-fuse", "losetup"), host.NeedDevice("/dev/fuse", "fuse"), host.NeedDevice("/dev/loop-control", "loop"))
	}
	return slices.Concat(findings, host.NeedModule(backends.Fault, "rbd"))
}

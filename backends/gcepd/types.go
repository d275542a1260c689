//go:build !lite

package gcepd

import (
	"context"
	"path"
	"strings"

	"stowage/backends"
)

// checkMachine refuses a disk type that the selected node could never attach. The API does not say which types a
// machine supports, so this covers the common cases, and Attach reports the others.
func (c cloud) checkMachine(ctx context.Context, zone, node, diskType string) error {
	if node == "" {
		return nil
	}
	instance, err := c.getInstance(ctx, zone, backends.InstanceOf(node))
	if isMissing(err) {
		return nil // Attach reports a missing instance, if it is still missing then
	}
	if err != nil {
		return classify(err)
	}
	machineType := path.Base(instance.MachineType)
	if other := alternativeType(machineType, diskType); other != "" {
		return backends.ErrInvalid.Errorf("the pod's node %s has the machine type %s, which cannot attach a %s disk; use a class with the parameter `type: %s`", node, machineType, diskType, other)
	}
	return nil
}

// alternativeType returns a disk type to use instead if the machine type is known not to support diskType, and
// otherwise "".
func alternativeType(machineType, diskType string) string {
	series, _, _ := strings.Cut(machineType, "-")
	switch isFourthGeneration := len(series) > 1 && series[1] == '4'; {
	case isFourthGeneration && strings.HasPrefix(diskType, "pd-"):
		return "hyperdisk-balanced"
	case (series == "c3" || series == "c3d") && diskType == "pd-standard":
		return "pd-balanced"
	}
	return ""
}

// minPerformance returns the minimum IOPS and MiB/s that Google accepts for a Hyperdisk of the given type and size.
func minPerformance(diskType string, gib int64) (iops, throughput int64) {
	per := func(rate, unit int64) int64 { return backends.RoundUp(rate*gib, unit) / unit }
	switch diskType {
	case "hyperdisk-balanced":
		return min(500*gib, 3000), 0
	case "hyperdisk-extreme":
		return 2 * gib, 0
	case "hyperdisk-ml":
		return 0, per(12, 100)
	case "hyperdisk-throughput":
		return 0, per(10, 1024)
	}
	return 0, 0
}

// resizeUpdate returns the update that gives a disk a new size, with the minimum performance for that size, and the
// update's field paths.
func resizeUpdate(d diskResource, gib int64) (update diskResource, fields []string) {
	update, fields = diskResource{Name: d.Name, SizeGb: gib}, []string{"sizeGb"}
	iops, throughput := minPerformance(path.Base(d.Type), gib)
	if d.ProvisionedIops < iops {
		update.ProvisionedIops, fields = iops, append(fields, "provisionedIops")
	}
	if d.ProvisionedThroughput < throughput {
		update.ProvisionedThroughput, fields = throughput, append(fields, "provisionedThroughput")
	}
	return update, fields
}

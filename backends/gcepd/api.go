//go:build !lite

package gcepd

import (
	"context"

	"google.golang.org/api/compute/v1"
)

// api holds the Compute Engine calls that this backend makes, bound to one project. They are closures so that no type
// here contains the SDK's Service. If one did, the linker would keep every Compute Engine method, which adds 12 MB.
type api struct {
	listDisks     func(ctx context.Context, filter string, each func(*compute.DiskAggregatedList) error) error
	listInstances func(ctx context.Context, each func(*compute.InstanceAggregatedList) error) error
	getDisk       func(ctx context.Context, zone, name string) (*compute.Disk, error)
	getInstance   func(ctx context.Context, zone, name string) (*compute.Instance, error)

	insert    func(ctx context.Context, zone string, d *compute.Disk) (*compute.Operation, error)
	setLabels func(ctx context.Context, zone, name string, r *compute.ZoneSetLabelsRequest) (*compute.Operation, error)
	resize    func(ctx context.Context, zone, name string, r *compute.DisksResizeRequest) (*compute.Operation, error)
	update    func(ctx context.Context, zone string, d *compute.Disk, fields []string) (*compute.Operation, error)
	remove    func(ctx context.Context, zone, name string) (*compute.Operation, error)
	attach    func(ctx context.Context, zone, instance string, d *compute.AttachedDisk) (*compute.Operation, error)
	detach    func(ctx context.Context, zone, instance, device string) (*compute.Operation, error)
	wait      func(ctx context.Context, zone, operation string) (*compute.Operation, error)
}

func newAPI(s *compute.Service, project string) api {
	return api{
		listDisks: func(ctx context.Context, filter string, each func(*compute.DiskAggregatedList) error) error {
			return s.Disks.AggregatedList(project).Filter(filter).Pages(ctx, each)
		},
		listInstances: func(ctx context.Context, each func(*compute.InstanceAggregatedList) error) error {
			return s.Instances.AggregatedList(project).Pages(ctx, each)
		},
		getDisk: func(ctx context.Context, zone, name string) (*compute.Disk, error) {
			return s.Disks.Get(project, zone, name).Context(ctx).Do()
		},
		getInstance: func(ctx context.Context, zone, name string) (*compute.Instance, error) {
			return s.Instances.Get(project, zone, name).Context(ctx).Do()
		},
		insert: func(ctx context.Context, zone string, d *compute.Disk) (*compute.Operation, error) {
			return s.Disks.Insert(project, zone, d).Context(ctx).Do()
		},
		setLabels: func(ctx context.Context, zone, name string, r *compute.ZoneSetLabelsRequest) (*compute.Operation, error) {
			return s.Disks.SetLabels(project, zone, name, r).Context(ctx).Do()
		},
		resize: func(ctx context.Context, zone, name string, r *compute.DisksResizeRequest) (*compute.Operation, error) {
			return s.Disks.Resize(project, zone, name, r).Context(ctx).Do()
		},
		update: func(ctx context.Context, zone string, d *compute.Disk, fields []string) (*compute.Operation, error) {
			return s.Disks.Update(project, zone, d.Name, d).Paths(fields...).Context(ctx).Do()
		},
		remove: func(ctx context.Context, zone, name string) (*compute.Operation, error) {
			return s.Disks.Delete(project, zone, name).Context(ctx).Do()
		},
		attach: func(ctx context.Context, zone, instance string, d *compute.AttachedDisk) (*compute.Operation, error) {
			return s.Instances.AttachDisk(project, zone, instance, d).Context(ctx).Do()
		},
		detach: func(ctx context.Context, zone, instance, device string) (*compute.Operation, error) {
			return s.Instances.DetachDisk(project, zone, instance, device).Context(ctx).Do()
		},
		wait: func(ctx context.Context, zone, operation string) (*compute.Operation, error) {
			return s.ZoneOperations.Wait(project, zone, operation).Context(ctx).Do()
		},
	}
}

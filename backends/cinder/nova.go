//go:build !lite

package cinder

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/gophercloud/gophercloud/v2/openstack/blockstorage/v3/volumes"
	"github.com/gophercloud/gophercloud/v2/openstack/compute/v2/servers"
	"github.com/gophercloud/gophercloud/v2/openstack/compute/v2/volumeattach"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// These are the first versions of Nova's API that do so.
const (
	detachFromShelved = "2.20"
	attachMultiattach = "2.60"
)

// clearStaleAttachments frees a volume that Cinder still takes for a deleted server's.
func (c cloud) clearStaleAttachments(ctx context.Context, d clouddisk.Disk) (volumes.Volume, error) {
	v, err := c.get(ctx, d.ID)
	if err != nil {
		return v, err
	}
	all, err := c.attachmentsOf(ctx, v)
	if err != nil || slices.ContainsFunc(all, func(a attachment) bool { return a.holder != "" || a.isReserved }) {
		return v, cmp.Or(err, clouddisk.ErrRaced)
	}
	for _, a := range all {
		if err := volumes.Detach(ctx, c.cinder, d.ID, volumes.DetachOpts{AttachmentID: a.id}).Err; err != nil {
			return v, explain(err)
		}
	}
	return v, nil
}

func (c cloud) serverID(ctx context.Context, instance string) (string, error) {
	// Nova takes the name for a pattern, and finds it anywhere in a server's.
	pages, err := servers.List(c.nova, servers.ListOpts{Name: instance}).AllPages(ctx)
	if err != nil {
		return "", explain(err)
	}
	found, err := servers.ExtractServers(pages)
	found = slices.DeleteFunc(found, func(s servers.Server) bool { return backends.InstanceOf(s.Name) != instance })
	if len(found) != 1 {
		return "", cmp.Or(err, backends.ErrInvalid.Errorf("the project has %d servers named %s; a node must have the name of exactly one", len(found), instance))
	}
	return found[0].ID, nil
}

// explainNova tells a server that is in the middle of another task from one that needs a person.
func explainNova(err error, server string) error {
	conflict := func(words string) bool { return says(err, http.StatusConflict, words) }
	var remedy string
	switch {
	case says(err, http.StatusForbidden, "number of disk devices"):
		return backends.ErrNoSpace.Errorf("the server %s has as many disks as Nova allows; run the pod on another node", server)
	case conflict("task_state"), conflict("device path"):
		return fmt.Errorf("%w: the server %s is busy: %w", clouddisk.ErrRaced, server, err)
	case conflict("is locked"):
		remedy = "is locked; unlock it with `openstack server unlock`"
	case conflict("service is unavailable"):
		remedy = "is on a host that is down; delete the server, or have an administrator evacuate it"
	case conflict("vm_state shelved"):
		remedy = "is shelved; unshelve it, or run the pod on another node"
	case conflict("vm_state"):
		remedy = "is in a state in which Nova does not change its disks; see `openstack server show`, and then resume, unrescue, hard reboot or delete it"
	default:
		return explain(err)
	}
	return backends.ErrUnavailable.Errorf("the server %s %s", server, remedy)
}

func holds(d clouddisk.Disk, instance string) bool {
	return d.Holder == instance || slices.Contains(d.AlsoHeldBy, instance)
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	server, err := c.serverID(ctx, instance)
	if err != nil {
		return err
	}
	v, err := c.clearStaleAttachments(ctx, d)
	if err != nil {
		return err
	}
	nova := c.nova
	if v.Multiattach {
		nova = atVersion(nova, attachMultiattach)
	}
	if err := volumeattach.Create(ctx, nova, server, volumeattach.CreateOpts{VolumeID: d.ID}).Err; err != nil {
		return explainNova(err, instance)
	}
	return c.settle(ctx, d.ID, "attach", func(now clouddisk.Disk) bool { return holds(now, instance) })
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	v, err := c.get(ctx, d.ID)
	if err != nil {
		return err
	}
	all, err := c.attachmentsOf(ctx, v)
	i := slices.IndexFunc(all, func(a attachment) bool { return a.holder == d.Holder })
	if err != nil || i < 0 {
		return err
	}
	if err := volumeattach.Delete(ctx, atVersion(c.nova, detachFromShelved), all[i].server, d.ID).Err; isMissing(err) {
		return fmt.Errorf("%w: Cinder has the volume on the server %s, and Nova does not", clouddisk.ErrRaced, d.Holder)
	} else if err != nil {
		return explainNova(err, d.Holder)
	}
	return c.settle(ctx, d.ID, "detach", func(now clouddisk.Disk) bool { return !holds(now, d.Holder) })
}

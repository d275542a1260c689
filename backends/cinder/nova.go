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

// These are the first Nova microversions that can detach from a shelved server, and attach a multiattach volume.
const (
	detachFromShelved = "2.20"
	attachMultiattach = "2.60"
)

// clearStaleAttachments removes the attachments that Cinder still has for deleted servers. It returns ErrRaced if the
// volume has any other attachment.
func (c cloud) clearStaleAttachments(ctx context.Context, d clouddisk.Disk) (volumes.Volume, error) {
	v, err := c.get(ctx, d.ID)
	if err != nil {
		return v, err
	}
	all, err := c.attachmentsOf(ctx, v)
	if err != nil || slices.ContainsFunc(all, func(a attachment) bool { return a.instance != "" || a.isReserved }) {
		return v, cmp.Or(err, clouddisk.ErrRaced)
	}
	for _, a := range all {
		if err := volumes.Detach(ctx, c.cinder, d.ID, volumes.DetachOpts{AttachmentID: a.id}).Err; err != nil {
			return v, classify(err)
		}
	}
	return v, nil
}

func (c cloud) serverID(ctx context.Context, instance string) (string, error) {
	// Nova treats the name as a regular expression that may match any part of a server's name, so the result is
	// filtered below.
	pages, err := servers.List(c.nova, servers.ListOpts{Name: instance}).AllPages(ctx)
	if err != nil {
		return "", classify(err)
	}
	found, err := servers.ExtractServers(pages)
	found = slices.DeleteFunc(found, func(s servers.Server) bool { return backends.InstanceOf(s.Name) != instance })
	if len(found) != 1 {
		return "", cmp.Or(err, backends.ErrInvalid.Errorf("the project has %d servers named %s; a node must have the name of exactly one", len(found), instance))
	}
	return found[0].ID, nil
}

// classifyNova maps Nova's refusal to attach or detach. A server that is busy with another task is retried. For one
// that needs an operator, the error says what to do.
func classifyNova(err error, server string) error {
	conflict := func(words string) bool { return responseContains(err, http.StatusConflict, words) }
	var remedy string
	switch {
	case responseContains(err, http.StatusForbidden, "number of disk devices"):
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
		return classify(err)
	}
	return backends.ErrUnavailable.Errorf("the server %s %s", server, remedy)
}

func isAttachedTo(d clouddisk.Disk, instance string) bool {
	return d.AttachedTo == instance || slices.Contains(d.AlsoAttachedTo, instance)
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
		return classifyNova(err, instance)
	}
	return c.waitFor(ctx, d.ID, "attach", func(now clouddisk.Disk) bool { return isAttachedTo(now, instance) })
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	v, err := c.get(ctx, d.ID)
	if err != nil {
		return err
	}
	all, err := c.attachmentsOf(ctx, v)
	i := slices.IndexFunc(all, func(a attachment) bool { return a.instance == d.AttachedTo })
	if err != nil || i < 0 {
		return err
	}
	if err := volumeattach.Delete(ctx, atVersion(c.nova, detachFromShelved), all[i].server, d.ID).Err; isMissing(err) {
		return fmt.Errorf("%w: Cinder has the volume on the server %s, and Nova does not", clouddisk.ErrRaced, d.AttachedTo)
	} else if err != nil {
		return classifyNova(err, d.AttachedTo)
	}
	return c.waitFor(ctx, d.ID, "detach", func(now clouddisk.Disk) bool { return !isAttachedTo(now, d.AttachedTo) })
}

//go:build !lite

package cinder

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/gophercloud/gophercloud/v2/openstack/blockstorage/v3/attachments"
	"github.com/gophercloud/gophercloud/v2/openstack/blockstorage/v3/volumes"
	"github.com/gophercloud/gophercloud/v2/openstack/compute/v2/servers"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// listAttachments is the first version of the API that shows a reservation.
const listAttachments = "3.27"

func stateOf(status string) (_ clouddisk.State, remedy string) {
	switch status {
	case "available", "in-use":
		return clouddisk.Settled, ""
	case "creating", "reserved", "attaching", "detaching", "extending", "deleting":
		return clouddisk.Changing, ""
	case "backing-up", "restoring-backup", "uploading", "downloading", "retyping", "reverting", "managing", "unmanaging":
		return clouddisk.Blocked, "try again when that has ended"
	case "maintenance":
		return clouddisk.Blocked, "try again when the administrator has finished with it"
	case "awaiting-transfer":
		return clouddisk.Blocked, "cancel that with `openstack volume transfer request delete`"
	case "error_extending", "error_backing-up":
		return clouddisk.Blocked, "its data is whole, but an administrator must reset its status with `openstack volume set --state`"
	case "error", "error_deleting", "error_restoring", "error_managing":
		return clouddisk.Broken, ""
	}
	return clouddisk.Unknown, "see `openstack volume show`"
}

func (c cloud) diskOf(v volumes.Volume) clouddisk.Disk {
	d := clouddisk.Disk{ID: v.ID, Name: v.Name, Size: int64(v.Size) * backends.GiB, Tags: v.Metadata, Status: v.Status, Encrypted: v.Encrypted}
	if d.State, d.Remedy = stateOf(v.Status); !c.ignoreZone {
		d.Zone = v.AvailabilityZone
	}
	return d
}

type attachment struct {
	id, server string

	// holder is empty if the server has been deleted.
	holder string

	// isReserved is true of an attachment that is under way, or is kept for a server that is shelved.
	isReserved, isShelved bool
}

func (c cloud) attachmentsOf(ctx context.Context, v volumes.Volume) (all []attachment, err error) {
	for _, a := range v.Attachments {
		all = append(all, attachment{id: a.AttachmentID, server: a.ServerID})
		if a.ServerID == "" {
			all[len(all)-1].holder = "host " + a.HostName // not through Nova, and so never one of our nodes
		}
	}
	// A volume does not list its reservations, and the status of a multiattach one may not show them either.
	if v.Status == "reserved" || v.Multiattach {
		reserved, err := c.reservations(ctx, v.ID)
		if err != nil {
			return nil, err
		}
		all = append(all, reserved...)
	}
	for i, a := range all {
		if a.server == "" {
			continue
		}
		switch server, err := servers.Get(ctx, c.nova, a.server).Extract(); {
		case isMissing(err):
		case err != nil:
			return nil, explain(err)
		default:
			all[i].holder, all[i].isShelved = cmp.Or(backends.InstanceOf(server.Name), server.ID), strings.HasPrefix(server.Status, "SHELVED")
		}
	}
	return all, nil
}

func (c cloud) reservations(ctx context.Context, volume string) (found []attachment, _ error) {
	pages, err := attachments.List(atVersion(c.cinder, listAttachments), attachments.ListOpts{VolumeID: volume}).AllPages(ctx)
	if err != nil {
		return nil, explain(err)
	}
	all, err := attachments.ExtractAttachments(pages)
	for _, a := range all {
		if a.VolumeID == volume && a.Status == "reserved" {
			found = append(found, attachment{id: a.ID, server: a.Instance, isReserved: true})
		}
	}
	return found, err
}

func (c cloud) withHolders(ctx context.Context, v volumes.Volume) (clouddisk.Disk, error) {
	d := c.diskOf(v)
	all, err := c.attachmentsOf(ctx, v)
	var holders []string
	for _, a := range all {
		// A server that is migrating has two attachments.
		if a.holder != "" && !slices.Contains(holders, a.holder) {
			holders = append(holders, a.holder)
		}
	}
	if len(holders) > 0 {
		d.Holder, d.AlsoHeldBy = holders[0], holders[1:]
	}
	reserved := slices.DeleteFunc(all, func(a attachment) bool { return !a.isReserved })
	switch orphan := slices.IndexFunc(reserved, func(a attachment) bool { return a.holder == "" }); {
	case len(reserved) == 0, v.Status != "reserved" && d.State != clouddisk.Settled:
	case orphan >= 0:
		d.State, d.Status = clouddisk.Blocked, "reserved"
		d.Remedy = "that is for no server of this project; if it is stale, run `openstack volume attachment delete " + reserved[orphan].id + "`"
	case !slices.ContainsFunc(reserved, func(a attachment) bool { return !a.isShelved }):
		d.State = clouddisk.Settled // there is nothing to wait for
	}
	return d, err
}

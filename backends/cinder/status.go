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

// listAttachments is the first Cinder microversion that lists attachments, and so shows reservations.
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

	// instance is the server's instance name, or empty if the server has been deleted.
	instance string

	// isReserved marks an attachment that is still being made, or that is kept for a shelved server. isShelved marks
	// the latter.
	isReserved, isShelved bool
}

func (c cloud) attachmentsOf(ctx context.Context, v volumes.Volume) (all []attachment, err error) {
	for _, a := range v.Attachments {
		all = append(all, attachment{id: a.AttachmentID, server: a.ServerID})
		if a.ServerID == "" {
			all[len(all)-1].instance = "host " + a.HostName // attached without Nova, so never to one of the cluster's nodes
		}
	}
	// A volume's record omits its reservations, and a multiattach volume's status may not show them either, so list
	// them separately.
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
			return nil, classify(err)
		default:
			all[i].instance, all[i].isShelved = cmp.Or(backends.InstanceOf(server.Name), server.ID), strings.HasPrefix(server.Status, "SHELVED")
		}
	}
	return all, nil
}

func (c cloud) reservations(ctx context.Context, volume string) (found []attachment, _ error) {
	pages, err := attachments.List(atVersion(c.cinder, listAttachments), attachments.ListOpts{VolumeID: volume}).AllPages(ctx)
	if err != nil {
		return nil, classify(err)
	}
	all, err := attachments.ExtractAttachments(pages)
	for _, a := range all {
		if a.VolumeID == volume && a.Status == "reserved" {
			found = append(found, attachment{id: a.ID, server: a.Instance, isReserved: true})
		}
	}
	return found, err
}

func (c cloud) withAttachments(ctx context.Context, v volumes.Volume) (clouddisk.Disk, error) {
	d := c.diskOf(v)
	all, err := c.attachmentsOf(ctx, v)
	var instances []string
	for _, a := range all {
		// A server that is migrating has two attachments.
		if a.instance != "" && !slices.Contains(instances, a.instance) {
			instances = append(instances, a.instance)
		}
	}
	if len(instances) > 0 {
		d.AttachedTo, d.AlsoAttachedTo = instances[0], instances[1:]
	}
	reserved := slices.DeleteFunc(all, func(a attachment) bool { return !a.isReserved })
	switch orphan := slices.IndexFunc(reserved, func(a attachment) bool { return a.instance == "" }); {
	case len(reserved) == 0, v.Status != "reserved" && d.State != clouddisk.Settled:
	case orphan >= 0:
		d.State, d.Status = clouddisk.Blocked, "reserved"
		d.Remedy = "that is for no server of this project; if it is stale, run `openstack volume attachment delete " + reserved[orphan].id + "`"
	case !slices.ContainsFunc(reserved, func(a attachment) bool { return !a.isShelved }):
		d.State = clouddisk.Settled // a shelved server's reservation is not an operation in progress
	}
	return d, err
}

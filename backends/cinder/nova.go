//go:build !lite

package cinder

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/blockstorage/v3/volumes"
	"github.com/gophercloud/gophercloud/v2/openstack/compute/v2/servers"
	"github.com/gophercloud/gophercloud/v2/openstack/compute/v2/volumeattach"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// holderOf is empty for an attachment whose server has been deleted.
func (c cloud) holderOf(ctx context.Context, a volumes.Attachment) (string, error) {
	if a.ServerID == "" {
		return "host " + a.HostName, nil // not through Nova, and so never one of our nodes
	}
	server, err := servers.Get(ctx, c.nova, a.ServerID).Extract()
	if isMissing(err) {
		return "", nil
	}
	if err != nil {
		return "", explain(err)
	}
	return cmp.Or(backends.InstanceOf(server.Name), server.ID), nil
}

// clearStaleAttachments frees a volume that Cinder still takes for a deleted server's.
func (c cloud) clearStaleAttachments(ctx context.Context, d clouddisk.Disk) error {
	v, err := volumes.Get(ctx, c.cinder, d.ID).Extract()
	if isMissing(err) {
		return nil
	}
	if err != nil {
		return explain(err)
	}
	for _, a := range v.Attachments {
		if holder, err := c.holderOf(ctx, a); err != nil || holder != "" {
			return cmp.Or(err, clouddisk.ErrRaced)
		}
		if err := volumes.Detach(ctx, c.cinder, d.ID, volumes.DetachOpts{AttachmentID: a.AttachmentID}).Err; err != nil {
			return explain(err)
		}
	}
	return nil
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

// raced is for a server that is in the middle of another task.
func raced(err error) error {
	if gophercloud.ResponseCodeIs(err, http.StatusConflict) {
		return fmt.Errorf("%w: %w", clouddisk.ErrRaced, err)
	}
	return explain(err)
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	server, err := c.serverID(ctx, instance)
	if err != nil {
		return err
	}
	if err := c.clearStaleAttachments(ctx, d); err != nil {
		return err
	}
	if err := volumeattach.Create(ctx, c.nova, server, volumeattach.CreateOpts{VolumeID: d.ID}).Err; err != nil {
		return raced(err)
	}
	return c.settle(ctx, d.ID, "attach", "in-use")
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	v, err := volumes.Get(ctx, c.cinder, d.ID).Extract()
	if err != nil {
		return explain(err)
	}
	for _, a := range v.Attachments {
		if holder, err := c.holderOf(ctx, a); err != nil {
			return err
		} else if holder != d.Holder {
			continue
		}
		if err := volumeattach.Delete(ctx, c.nova, a.ServerID, d.ID).Err; isMissing(err) {
			return clouddisk.ErrRaced
		} else if err != nil {
			return raced(err)
		}
		return c.settle(ctx, d.ID, "detach", "available")
	}
	return nil
}

//go:build !lite

package cinder

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/blockstorage/v3/volumes"
	"github.com/gophercloud/gophercloud/v2/openstack/config"
	"github.com/gophercloud/gophercloud/v2/openstack/config/clouds"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/remote"
)

const (
	serviceName = "OpenStack"

	// extendInUse is the first version of the API that grows an attached volume.
	extendInUse = "3.42"
)

// cloud knows a disk by its id, since names are not unique.
type cloud struct{ cinder, nova *gophercloud.ServiceClient }

var _ clouddisk.Editor = cloud{}

func connect(ctx context.Context, c clouddisk.Config) (clouddisk.Cloud, error) {
	text, err := c.ReadSetting("cloudsFile")
	if err != nil {
		return nil, err
	}
	auth, where, tlsConfig, err := clouds.Parse(clouds.WithCloudName(c.Settings["cloud"]), clouds.WithCloudsYAML(bytes.NewReader(text)))
	if err != nil {
		// Without the parser's words, which may quote a password.
		return nil, backends.ErrDenied.Errorf("the pool's cloudsFile is not a clouds.yaml with the entry %q and the files that it names", c.Settings["cloud"])
	}
	transport, err := remote.Transport(c.Store, tlsConfig)
	if err != nil {
		return nil, err
	}
	auth.AllowReauth = auth.TokenID == ""
	provider, err := config.NewProviderClient(ctx, auth, config.WithHTTPClient(http.Client{Transport: transport}))
	if err != nil {
		return nil, explain(err)
	}
	var result cloud
	if result.cinder, err = openstack.NewBlockStorageV3(provider, where); err == nil {
		result.nova, err = openstack.NewComputeV2(provider, where)
	}
	return result, explain(err)
}

func (cloud) Close(context.Context) {}

func explain(err error) error {
	if err == nil {
		return nil
	}
	response, _ := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err)
	if response.Actual == http.StatusRequestEntityTooLarge {
		return backends.ErrNoSpace.Errorf("the project is at its quota: %s", response.Body)
	}
	if errors.As(err, new(*gophercloud.ErrUnableToReauthenticate)) {
		response.Actual = http.StatusUnauthorized
	}
	return remote.Explain(serviceName, response.Actual, err)
}

func isMissing(err error) bool { return gophercloud.ResponseCodeIs(err, http.StatusNotFound) }

func diskOf(v volumes.Volume) clouddisk.Disk {
	d := clouddisk.Disk{ID: v.ID, Name: v.Name, Size: int64(v.Size) * backends.GiB, Tags: v.Metadata, Zone: v.AvailabilityZone}
	switch {
	// After a failed extension a volume is whole, at its old size.
	case v.Status == "available", v.Status == "in-use", v.Status == "error_extending":
	case strings.HasPrefix(v.Status, "error"):
		d.State = clouddisk.Broken
	default:
		d.State = clouddisk.Changing
	}
	return d
}

func (c cloud) withHolder(ctx context.Context, v volumes.Volume) (d clouddisk.Disk, err error) {
	d = diskOf(v)
	for _, a := range v.Attachments {
		if d.Holder, err = c.holderOf(ctx, a); d.Holder != "" || err != nil {
			break
		}
	}
	return d, err
}

// list returns the oldest first.
func (c cloud) list(ctx context.Context, name string) ([]volumes.Volume, error) {
	pages, err := volumes.List(c.cinder, volumes.ListOpts{Name: name}).AllPages(ctx)
	if err != nil {
		return nil, explain(err)
	}
	all, err := volumes.ExtractVolumes(pages)
	// An operator can make Cinder ignore a filter.
	all = slices.DeleteFunc(all, func(v volumes.Volume) bool { return name != "" && v.Name != name })
	slices.SortFunc(all, func(a, b volumes.Volume) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), strings.Compare(a.ID, b.ID))
	})
	return all, err
}

func (c cloud) List(ctx context.Context) (disks []clouddisk.Disk, _ error) {
	all, err := c.list(ctx, "")
	for _, v := range all {
		disks = append(disks, diskOf(v))
	}
	return disks, err
}

// Find takes the oldest, so that all agree while two that raced to create one are both there.
func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	found, err := c.list(ctx, name)
	if err != nil || len(found) == 0 {
		return clouddisk.Disk{}, cmp.Or(err, backends.ErrNotFound.Errorf("Cinder has no volume named %s", name))
	}
	return c.withHolder(ctx, found[0])
}

func (c cloud) Existing(ctx context.Context, id string) (clouddisk.Disk, error) {
	if !remote.IsUUID(id) {
		return clouddisk.Disk{}, backends.ErrInvalid.Errorf("existing is a volume's id, since names are not unique, and %s is not one", backends.Quote(id))
	}
	v, err := volumes.Get(ctx, c.cinder, id).Extract()
	if isMissing(err) {
		return clouddisk.Disk{}, backends.ErrNotFound.Errorf("Cinder has no volume %s", id)
	}
	if err != nil {
		return clouddisk.Disk{}, explain(err)
	}
	return c.withHolder(ctx, *v)
}

// settle waits for what Cinder has accepted, which must leave the volume with one of the statuses.
func (c cloud) settle(ctx context.Context, id, action string, statuses ...string) error {
	return remote.Until(ctx, func() (bool, error) {
		switch v, err := volumes.Get(ctx, c.cinder, id).Extract(); {
		case isMissing(err) && len(statuses) == 0:
			return true, nil
		case err != nil:
			return false, explain(err)
		case diskOf(*v).State == clouddisk.Changing:
			return false, nil
		case !slices.Contains(statuses, v.Status):
			return false, backends.ErrUnavailable.Errorf("%s accepted the request to %s volume %s, but left it %s; `openstack volume message list` may say why", serviceName, action, id, v.Status)
		}
		return true, nil
	})
}

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	made, err := volumes.Create(ctx, c.cinder, volumes.CreateOpts{
		Name: s.Key, Size: int(s.Size / backends.GiB), Metadata: tags,
		VolumeType: s.Options["type"], AvailabilityZone: cmp.Or(s.Options["availability"], s.Zone),
	}, nil).Extract()
	if err != nil {
		return explain(err)
	}
	if err := c.settle(ctx, made.ID, "create", "available", "in-use"); err != nil {
		return err
	}
	// Nothing stopped another machine from making one too. Nobody uses the younger.
	all, err := c.list(ctx, s.Key)
	if err != nil || len(all) == 0 || all[0].ID == made.ID {
		return err
	}
	return c.Delete(ctx, diskOf(*made))
}

// SetTags replaces the metadata, but for what Cinder keeps there for itself.
func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	own := maps.Clone(tags)
	delete(own, "attached_mode")
	delete(own, "readonly")
	return explain(volumes.Update(ctx, c.cinder, d.ID, volumes.UpdateOpts{Metadata: own}).Err)
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	client := *c.cinder
	if d.Holder != "" {
		client.Microversion = extendInUse
	}
	if err := volumes.ExtendSize(ctx, &client, d.ID, volumes.ExtendSizeOpts{NewSize: int(size / backends.GiB)}).Err; err != nil {
		return explain(err)
	}
	return c.settle(ctx, d.ID, "extend", "available", "in-use")
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if err := c.clearStaleAttachments(ctx, d); err != nil {
		return err
	}
	if err := volumes.Delete(ctx, c.cinder, d.ID, nil).Err; err != nil && !isMissing(err) {
		return explain(err)
	}
	return c.settle(ctx, d.ID, "delete")
}

func (cloud) Address(_ context.Context, d clouddisk.Disk) (finder.Address, error) {
	return finder.Address{Serial: d.ID}, nil
}

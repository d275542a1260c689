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

	// luksHeader is the most that an encrypted volume loses to its header: 2 MiB with LUKS1, and 16 with LUKS2.
	luksHeader = 16 * backends.MiB
)

// cloud knows a disk by its id, since names are not unique.
type cloud struct {
	cinder, nova *gophercloud.ServiceClient
	ignoreZone   bool
}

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
	result := cloud{ignoreZone: c.Settings["ignoreVolumeAZ"] == "true"}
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

// says is for answers that only their words tell apart. They are in English unless another language is asked for.
func says(err error, status int, words string) bool {
	response, _ := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err)
	return response.Actual == status && bytes.Contains(bytes.ToLower(response.Body), []byte(words))
}

func atVersion(client *gophercloud.ServiceClient, version string) *gophercloud.ServiceClient {
	versioned := *client
	versioned.Microversion = version
	return &versioned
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
		disks = append(disks, c.diskOf(v))
	}
	return disks, err
}

// Find takes the oldest, so that all agree while two that raced to create one are both there.
func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	found, err := c.list(ctx, name)
	if err != nil || len(found) == 0 {
		return clouddisk.Disk{}, cmp.Or(err, backends.ErrNotFound.Errorf("Cinder has no volume named %s", name))
	}
	return c.withHolders(ctx, found[0])
}

func (c cloud) Existing(ctx context.Context, id string) (clouddisk.Disk, error) {
	if !remote.IsUUID(id) {
		return clouddisk.Disk{}, backends.ErrInvalid.Errorf("existing is a volume's id, since names are not unique, and %s is not one", backends.Quote(id))
	}
	v, err := c.get(ctx, id)
	if err != nil {
		return clouddisk.Disk{}, err
	}
	return c.withHolders(ctx, v)
}

func (c cloud) get(ctx context.Context, id string) (volumes.Volume, error) {
	v, err := volumes.Get(ctx, c.cinder, id).Extract()
	if isMissing(err) {
		return volumes.Volume{}, backends.ErrNotFound.Errorf("Cinder has no volume %s", id)
	}
	if err != nil {
		return volumes.Volume{}, explain(err)
	}
	return *v, nil
}

// settle waits for what Cinder or Nova has accepted, and then asks whether it was done. A nil isDone waits for the volume to go.
func (c cloud) settle(ctx context.Context, id, action string, isDone func(clouddisk.Disk) bool) error {
	var d clouddisk.Disk
	err := remote.Until(ctx, func() (_ bool, err error) {
		d, err = c.Existing(ctx, id)
		return d.State != clouddisk.Changing, err
	})
	switch {
	case isDone == nil && errors.Is(err, backends.ErrNotFound):
		return nil
	case err != nil, isDone != nil && isDone(d):
		return err
	}
	return backends.ErrUnavailable.Errorf("%s accepted the request to %s volume %s, but left it %s; %s",
		serviceName, action, id, d.Status, cmp.Or(d.Remedy, "`openstack volume message list` may say why"))
}

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	zone := s.Options["availability"]
	if zone == "" && !c.ignoreZone {
		zone = s.Zone
	}
	made, err := volumes.Create(ctx, c.cinder, volumes.CreateOpts{
		Name: s.Key, Size: int(s.Size / backends.GiB), Metadata: tags, VolumeType: s.Options["type"], AvailabilityZone: zone,
	}, nil).Extract()
	switch {
	case err == nil:
	case s.Options["availability"] == "" && zone != "" && says(err, http.StatusBadRequest, "availability zone"):
		return backends.ErrInvalid.Errorf("Cinder has no zone %s for this volume, and that is the node's; if its zones are not Nova's, set ignoreVolumeAZ in pool.yaml", backends.Quote(zone))
	case s.Options["type"] != "" && says(err, http.StatusNotFound, "volume type"):
		return backends.ErrInvalid.Errorf("Cinder has no volume type %s; set the class's type to one from `openstack volume type list`", backends.Quote(s.Options["type"]))
	default:
		return explain(err)
	}
	if err := c.settle(ctx, made.ID, "create", func(d clouddisk.Disk) bool { return d.State != clouddisk.Broken }); err != nil {
		return err
	}
	// Nothing stopped another machine from making one too. Nobody uses the younger.
	all, err := c.list(ctx, s.Key)
	if err != nil || len(all) == 0 || all[0].ID == made.ID {
		return err
	}
	return c.Delete(ctx, c.diskOf(*made))
}

// SetTags replaces the metadata, but for what Cinder keeps there for itself.
func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	own := maps.Clone(tags)
	delete(own, "attached_mode")
	delete(own, "readonly")
	err := volumes.Update(ctx, c.cinder, d.ID, volumes.UpdateOpts{Metadata: own}).Err
	if d.State == clouddisk.Blocked && gophercloud.ResponseCodeIs(err, http.StatusBadRequest) {
		return backends.ErrUnavailable.Errorf("Cinder keeps the metadata of volume %s as it is while its status is %s; %s", d.ID, d.Status, d.Remedy)
	}
	return explain(err)
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	client := c.cinder
	if d.Holder != "" {
		client = atVersion(client, extendInUse)
	}
	if err := volumes.ExtendSize(ctx, client, d.ID, volumes.ExtendSizeOpts{NewSize: int(size / backends.GiB)}).Err; err != nil {
		return explain(err)
	}
	return c.settle(ctx, d.ID, "extend", func(now clouddisk.Disk) bool { return now.Size >= size })
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if _, err := c.clearStaleAttachments(ctx, d); err != nil && !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	if err := volumes.Delete(ctx, c.cinder, d.ID, nil).Err; err != nil && !isMissing(err) {
		return explain(err)
	}
	return c.settle(ctx, d.ID, "delete", nil)
}

// Address has the id as KVM shows it, and as ESXi does.
func (cloud) Address(_ context.Context, d clouddisk.Disk) (finder.Address, error) {
	address := finder.Address{Serial: d.ID, WWN: strings.ReplaceAll(d.ID, "-", "")}
	if d.Encrypted {
		address.Header = luksHeader
	}
	return address, nil
}

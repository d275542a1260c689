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

	// extendInUse is the first Cinder microversion that can extend an attached volume.
	extendInUse = "3.42"

	// luksHeader is the largest header of an encrypted volume: 2 MiB with LUKS1, and 16 MiB with LUKS2.
	luksHeader = 16 * backends.MiB
)

// cloud implements clouddisk.Cloud. A disk's ID is the volume's UUID, since names are not unique in Cinder.
type cloud struct {
	cinder, nova *gophercloud.ServiceClient
	ignoreZone   bool
}

// The one optional interface that the cloud implements.
var _ clouddisk.Editor = cloud{}

func connect(ctx context.Context, c clouddisk.Config) (clouddisk.Cloud, error) {
	text, err := c.ReadSetting("cloudsFile")
	if err != nil {
		return nil, err
	}
	auth, where, tlsConfig, err := clouds.Parse(clouds.WithCloudName(c.Settings["cloud"]), clouds.WithCloudsYAML(bytes.NewReader(text)))
	if err != nil {
		// Leave out the parser's error, which may quote a password.
		return nil, backends.ErrDenied.Errorf("the pool's cloudsFile is not a clouds.yaml with the entry %q and the files that it names", c.Settings["cloud"])
	}
	transport, err := remote.Transport(c.Store, tlsConfig)
	if err != nil {
		return nil, err
	}
	auth.AllowReauth = auth.TokenID == ""
	provider, err := config.NewProviderClient(ctx, auth, config.WithHTTPClient(http.Client{Transport: transport}))
	if err != nil {
		return nil, classify(err)
	}
	result := cloud{ignoreZone: c.Settings["ignoreVolumeAZ"] == "true"}
	if result.cinder, err = openstack.NewBlockStorageV3(provider, where); err == nil {
		result.nova, err = openstack.NewComputeV2(provider, where)
	}
	return result, classify(err)
}

func (cloud) Close(context.Context) {}

// classify maps an error from gophercloud to one of the backends errors.
func classify(err error) error {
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
	return remote.Classify(serviceName, response.Actual, err)
}

func isMissing(err error) bool { return gophercloud.ResponseCodeIs(err, http.StatusNotFound) }

// responseContains reports whether an error has the given status and words, for errors that differ only in their
// message. Messages are in English unless the request asks for another language.
func responseContains(err error, status int, words string) bool {
	response, _ := errors.AsType[gophercloud.ErrUnexpectedResponseCode](err)
	return response.Actual == status && bytes.Contains(bytes.ToLower(response.Body), []byte(words))
}

func atVersion(client *gophercloud.ServiceClient, version string) *gophercloud.ServiceClient {
	versioned := *client
	versioned.Microversion = version
	return &versioned
}

// list returns the volumes with the given name, or all if that is empty, oldest first.
func (c cloud) list(ctx context.Context, name string) ([]volumes.Volume, error) {
	pages, err := volumes.List(c.cinder, volumes.ListOpts{Name: name}).AllPages(ctx)
	if err != nil {
		return nil, classify(err)
	}
	all, err := volumes.ExtractVolumes(pages)
	// Filter again here, because an operator can configure Cinder to ignore a filter.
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

// Find returns the oldest volume with the name. If two machines have raced to create it, all of them then agree on
// which one to use.
func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	found, err := c.list(ctx, name)
	if err != nil || len(found) == 0 {
		return clouddisk.Disk{}, cmp.Or(err, backends.ErrNotFound.Errorf("Cinder has no volume named %s", name))
	}
	return c.withAttachments(ctx, found[0])
}

func (c cloud) Existing(ctx context.Context, id string) (clouddisk.Disk, error) {
	if !remote.IsUUID(id) {
		return clouddisk.Disk{}, backends.ErrInvalid.Errorf("existing is a volume's id, since names are not unique, and %s is not one", backends.Quote(id))
	}
	v, err := c.get(ctx, id)
	if err != nil {
		return clouddisk.Disk{}, err
	}
	return c.withAttachments(ctx, v)
}

func (c cloud) get(ctx context.Context, id string) (volumes.Volume, error) {
	v, err := volumes.Get(ctx, c.cinder, id).Extract()
	if isMissing(err) {
		return volumes.Volume{}, backends.ErrNotFound.Errorf("Cinder has no volume %s", id)
	}
	if err != nil {
		return volumes.Volume{}, classify(err)
	}
	return *v, nil
}

// waitFor waits until an operation that Cinder or Nova has accepted is over, and then checks its result with isDone. A
// nil isDone expects the volume to be gone.
func (c cloud) waitFor(ctx context.Context, id, action string, isDone func(clouddisk.Disk) bool) error {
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
	case s.Options["availability"] == "" && zone != "" && responseContains(err, http.StatusBadRequest, "availability zone"):
		return backends.ErrInvalid.Errorf("Cinder has no zone %s for this volume, and that is the node's; if its zones are not Nova's, set ignoreVolumeAZ in pool.yaml", backends.Quote(zone))
	case s.Options["type"] != "" && responseContains(err, http.StatusNotFound, "volume type"):
		return backends.ErrInvalid.Errorf("Cinder has no volume type %s; set the class's type to one from `openstack volume type list`", backends.Quote(s.Options["type"]))
	default:
		return classify(err)
	}
	if err := c.waitFor(ctx, made.ID, "create", func(d clouddisk.Disk) bool { return d.State != clouddisk.Broken }); err != nil {
		return err
	}
	// Another machine may have created a volume of this name at the same time. Everyone uses the oldest, so delete this
	// one if it is not that.
	all, err := c.list(ctx, s.Key)
	if err != nil || len(all) == 0 || all[0].ID == made.ID {
		return err
	}
	return c.Delete(ctx, c.diskOf(*made))
}

// SetTags replaces the volume's metadata, except for the keys that Cinder itself manages.
func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	own := maps.Clone(tags)
	delete(own, "attached_mode")
	delete(own, "readonly")
	err := volumes.Update(ctx, c.cinder, d.ID, volumes.UpdateOpts{Metadata: own}).Err
	if d.State == clouddisk.Blocked && gophercloud.ResponseCodeIs(err, http.StatusBadRequest) {
		return backends.ErrUnavailable.Errorf("Cinder keeps the metadata of volume %s as it is while its status is %s; %s", d.ID, d.Status, d.Remedy)
	}
	return classify(err)
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	client := c.cinder
	if d.AttachedTo != "" {
		client = atVersion(client, extendInUse)
	}
	if err := volumes.ExtendSize(ctx, client, d.ID, volumes.ExtendSizeOpts{NewSize: int(size / backends.GiB)}).Err; err != nil {
		return classify(err)
	}
	return c.waitFor(ctx, d.ID, "extend", func(now clouddisk.Disk) bool { return now.Size >= size })
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if _, err := c.clearStaleAttachments(ctx, d); err != nil && !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	if err := volumes.Delete(ctx, c.cinder, d.ID, nil).Err; err != nil && !isMissing(err) {
		return classify(err)
	}
	return c.waitFor(ctx, d.ID, "delete", nil)
}

// Address gives the volume's UUID both as KVM presents it, as a serial number, and as ESXi does, as a WWN.
func (cloud) Address(_ context.Context, d clouddisk.Disk) (finder.Address, error) {
	address := finder.Address{Serial: d.ID, WWN: strings.ReplaceAll(d.ID, "-", "")}
	if d.Encrypted {
		address.Header = luksHeader
	}
	return address, nil
}

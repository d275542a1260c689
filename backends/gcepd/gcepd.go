//go:build !lite

package gcepd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google"
	"google.golang.org/api/compute/v1"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/remote"
)

const serviceName = "Compute Engine"

// cloud knows a disk as ZONE/NAME.
type cloud struct {
	api
	project string
}

var _ clouddisk.Editor = cloud{}

func connect(ctx context.Context, c clouddisk.Config) (clouddisk.Cloud, error) {
	transport, err := remote.Transport(c.Store, nil)
	if err != nil {
		return nil, err
	}
	key, err := c.ReadSetting("credentialsFile")
	if err != nil {
		return nil, err
	}
	var tokens oauth2.TokenSource
	if key == nil {
		tokens = google.ComputeTokenSource("", compute.ComputeScope)
	} else if account, err := google.JWTConfigFromJSON(key, compute.ComputeScope); err != nil {
		return nil, backends.ErrDenied.Errorf("the pool's credentialsFile is not a service account's key in JSON")
	} else {
		tokens = account.TokenSource(context.WithValue(ctx, oauth2.HTTPClient, &http.Client{Transport: boundTransport{ctx, transport}}))
	}
	client := &http.Client{Transport: &oauth2.Transport{Source: tokens, Base: transport}}
	service, err := compute.NewService(ctx, option.WithHTTPClient(client), option.WithEndpoint(c.Settings["endpoint"]))
	return cloud{newAPI(service, c.Settings["project"]), c.Settings["project"]}, err
}

// boundTransport ends its requests with the call. The library asks for a token with no deadline.
type boundTransport struct {
	ctx  context.Context
	base http.RoundTripper
}

func (t boundTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.base.RoundTrip(r.WithContext(t.ctx))
}

func (cloud) Close(context.Context) {}

func explain(err error) error {
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok && refusal.Response.StatusCode < http.StatusInternalServerError {
		return remote.Explain(serviceName, http.StatusUnauthorized, err)
	}
	api, ok := errors.AsType[*googleapi.Error](err)
	if !ok {
		return remote.Explain(serviceName, 0, err)
	}
	for _, item := range api.Errors {
		// Each has two spellings: at once in a reply, or late in an operation.
		switch strings.ToLower(strings.ReplaceAll(item.Reason, "_", "")) {
		case "conditionnotmet", "resourcenotready", "alreadyexists", "resourcealreadyexists", "ratelimitexceeded":
			return fmt.Errorf("%w: %s", clouddisk.ErrRaced, item.Message)
		case "quotaexceeded", "zoneresourcepoolexhausted":
			return backends.ErrNoSpace.Errorf("%s: %s", serviceName, item.Message)
		case "resourceinusebyanotherresource":
			return backends.ErrInUse.Errorf("%s: %s", serviceName, item.Message)
		}
	}
	return remote.Explain(serviceName, api.Code, err)
}

func isMissing(err error) bool {
	api, ok := errors.AsType[*googleapi.Error](err)
	return ok && api.Code == http.StatusNotFound
}

// finish returns a function that waits for an operation, and gives its error as a reply's would be.
func (c cloud) finish(ctx context.Context) func(*compute.Operation, error) error {
	return func(op *compute.Operation, err error) error {
		for err == nil && op.Status != "DONE" {
			op, err = c.wait(ctx, path.Base(op.Zone), op.Name)
		}
		if err != nil || op.Error == nil {
			return err
		}
		late := &googleapi.Error{Code: int(op.HttpErrorStatusCode)}
		for _, item := range op.Error.Errors {
			late.Errors = append(late.Errors, googleapi.ErrorItem{Reason: item.Code, Message: item.Message})
		}
		return late
	}
}

func diskOf(d *compute.Disk) clouddisk.Disk {
	zone := path.Base(d.Zone)
	disk := clouddisk.Disk{
		ID: zone + "/" + d.Name, Name: d.Name, Size: d.SizeGb * backends.GiB, Tags: d.Labels,
		Zone: zone, Region: zone[:max(strings.LastIndex(zone, "-"), 0)], Version: d.LabelFingerprint,
	}
	if len(d.Users) > 0 {
		disk.Holder = path.Base(d.Users[0])
	}
	switch d.Status {
	case "READY":
	case "FAILED", "UNAVAILABLE":
		disk.State = clouddisk.Broken
	default:
		disk.State = clouddisk.Changing
	}
	return disk
}

// list looks in every zone, since a name is unique only within one.
func (c cloud) list(ctx context.Context, filter string) (disks []clouddisk.Disk, err error) {
	err = c.listDisks(ctx, filter, func(page *compute.DiskAggregatedList) error {
		if len(page.Unreachables) > 0 {
			return backends.ErrUnavailable.Errorf("%s cannot list the disks in %s; try again", serviceName, strings.Join(page.Unreachables, ", "))
		}
		for _, scope := range page.Items {
			for _, d := range scope.Disks {
				if d.Zone != "" {
					disks = append(disks, diskOf(d))
				}
			}
		}
		return nil
	})
	return disks, explain(err)
}

func (c cloud) List(ctx context.Context) ([]clouddisk.Disk, error) { return c.list(ctx, "") }

func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	disks, err := c.list(ctx, fmt.Sprintf("name = %q", name))
	disks = slices.DeleteFunc(disks, func(d clouddisk.Disk) bool { return d.Name != name }) // too much rests on it to trust the filter
	switch {
	case err != nil:
		return clouddisk.Disk{}, err
	case len(disks) == 0:
		return clouddisk.Disk{}, backends.ErrNotFound.Errorf("project %s has no zonal disk %s", c.project, name)
	case len(disks) > 1:
		return clouddisk.Disk{}, backends.ErrConflict.Errorf("both %s and %s exist; name one as ZONE/NAME, or remove the one that is not needed", disks[0].ID, disks[1].ID)
	}
	return disks[0], nil
}

func (c cloud) Existing(ctx context.Context, reference string) (clouddisk.Disk, error) {
	zone, name := path.Split(reference)
	zone = strings.TrimSuffix(zone, "/")
	_, err := resourceName(name)
	if _, zoneErr := resourceName(cmp.Or(zone, name)); cmp.Or(err, zoneErr) != nil {
		return clouddisk.Disk{}, backends.ErrInvalid.Errorf("existing is a disk's NAME or ZONE/NAME: %w", cmp.Or(err, zoneErr))
	}
	if zone == "" {
		return c.Find(ctx, name)
	}
	d, err := c.getDisk(ctx, zone, name)
	if isMissing(err) {
		return clouddisk.Disk{}, backends.ErrNotFound.Errorf("project %s has no disk %s", c.project, reference)
	}
	if err != nil {
		return clouddisk.Disk{}, explain(err)
	}
	return diskOf(d), nil
}

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	zone, err := c.chooseZone(ctx, s)
	if err != nil {
		return err
	}
	disk := &compute.Disk{
		Name: s.Key, SizeGb: s.Size / backends.GiB, Labels: tags, Description: "Stowage's volume " + s.Labels.Name,
		Type: "projects/" + c.project + "/zones/" + zone + "/diskTypes/" + cmp.Or(s.Options["type"], defaultType),
	}
	return explain(c.finish(ctx)(c.insert(ctx, zone, disk)))
}

func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	request := &compute.ZoneSetLabelsRequest{Labels: tags, LabelFingerprint: d.Version}
	return explain(c.finish(ctx)(c.setLabels(ctx, d.Zone, d.Name, request)))
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	request := &compute.DisksResizeRequest{SizeGb: size / backends.GiB}
	return explain(c.finish(ctx)(c.resize(ctx, d.Zone, d.Name, request)))
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if err := c.finish(ctx)(c.remove(ctx, d.Zone, d.Name)); !isMissing(err) {
		return explain(err)
	}
	return nil
}

func (c cloud) source(d clouddisk.Disk) string {
	return "projects/" + c.project + "/zones/" + d.Zone + "/disks/" + d.Name
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	attached := &compute.AttachedDisk{Source: c.source(d), DeviceName: d.Name, Mode: "READ_WRITE"}
	err := c.finish(ctx)(c.attach(ctx, d.Zone, instance, attached))
	if isMissing(err) {
		return backends.ErrInvalid.Errorf("the disk is in zone %s, which has no instance %s; run the pod on a node there", d.Zone, instance)
	}
	return explain(err)
}

// deviceName is empty if the holder, or the attachment, is gone. Whoever attached the disk chose it.
func (c cloud) deviceName(ctx context.Context, d clouddisk.Disk) (string, error) {
	instance, err := c.getInstance(ctx, d.Zone, d.Holder)
	if isMissing(err) {
		return "", nil
	}
	if err != nil {
		return "", explain(err)
	}
	if i := slices.IndexFunc(instance.Disks, func(a *compute.AttachedDisk) bool { return strings.HasSuffix(a.Source, c.source(d)) }); i >= 0 {
		return instance.Disks[i].DeviceName, nil
	}
	return "", nil
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	device, err := c.deviceName(ctx, d)
	if device == "" {
		return err
	}
	if err := c.finish(ctx)(c.detach(ctx, d.Zone, d.Holder, device)); !isMissing(err) {
		return explain(err)
	}
	return nil
}

func (c cloud) Address(ctx context.Context, d clouddisk.Disk) (finder.Address, error) {
	device, err := c.deviceName(ctx, d)
	if device == "" && err == nil {
		err = backends.ErrUnavailable.Errorf("the instance %s does not list the disk %s; try again", d.Holder, d.ID)
	}
	return finder.Address{Serial: device}, err
}

//go:build !lite

package gcepd

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google"
	"google.golang.org/api/googleapi"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/remote"
)

const serviceName = "Compute Engine"

// cloud implements clouddisk.Cloud. A disk's ID is ZONE/NAME.
type cloud struct {
	api
	project string
}

// The one optional interface that the cloud implements.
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
		tokens = google.ComputeTokenSource("", computeScope)
	} else if account, err := google.JWTConfigFromJSON(key, computeScope); err != nil {
		return nil, backends.ErrDenied.Errorf("the pool's credentialsFile is not a service account's key in JSON")
	} else {
		tokens = account.TokenSource(context.WithValue(ctx, oauth2.HTTPClient, &http.Client{Transport: boundTransport{ctx, transport}}))
	}
	client := &http.Client{Transport: &oauth2.Transport{Source: tokens, Base: remote.RetryWhen(transport, isThrottled)}}
	return cloud{newAPI(client, c.Settings["endpoint"], c.Settings["project"]), c.Settings["project"]}, nil
}

// boundTransport cancels its requests when ctx ends. The oauth2 library would otherwise request a token with no
// deadline.
type boundTransport struct {
	ctx  context.Context
	base http.RoundTripper
}

func (t boundTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.base.RoundTrip(r.WithContext(t.ctx))
}

func (cloud) Close(context.Context) {}

// finish returns a function that waits for an operation. It converts an operation's error to the type that an immediate
// response would have.
func (c cloud) finish(ctx context.Context) func(operation, error) error {
	return func(op operation, err error) error {
		for err == nil && op.Status != "DONE" {
			op, err = c.wait(ctx, path.Base(op.Zone), op.Name)
		}
		if err != nil || op.Error == nil {
			return err
		}
		late := &googleapi.Error{Code: op.HTTPStatus}
		for _, item := range op.Error.Errors {
			late.Errors = append(late.Errors, googleapi.ErrorItem{Reason: item.Code, Message: item.Message})
		}
		return late
	}
}

func diskOf(d diskResource) clouddisk.Disk {
	zone := path.Base(d.Zone)
	disk := clouddisk.Disk{
		ID: zone + "/" + d.Name, Name: d.Name, Size: d.SizeGb * backends.GiB, Tags: d.Labels,
		Zone: zone, Region: zone[:max(strings.LastIndex(zone, "-"), 0)], Version: d.LabelFingerprint, Status: d.Status,
	}
	for _, user := range d.Users {
		if disk.AttachedTo == "" {
			disk.AttachedTo = path.Base(user)
		} else {
			disk.AlsoAttachedTo = append(disk.AlsoAttachedTo, path.Base(user))
		}
	}
	switch d.Status {
	case "READY":
	case "CREATING", "RESTORING", "DELETING":
		disk.State = clouddisk.Changing
	case "FAILED":
		disk.State = clouddisk.Broken
	case "UNAVAILABLE":
		disk.State, disk.Remedy = clouddisk.Unknown, serviceName+" cannot reach it now, so try again later"
	default:
		disk.State = clouddisk.Unknown
	}
	return disk
}

// list lists the disks of every zone, since a name is unique only within a zone. It also returns the zones that the
// service could not reach.
func (c cloud) list(ctx context.Context, filter string) (disks []clouddisk.Disk, unreachable []string, err error) {
	err = c.listAll(ctx, "disks", filter, func(page aggregatedList) {
		unreachable = append(unreachable, page.Unreachables...)
		for name, scope := range page.Items {
			if scope.Warning != nil && scope.Warning.Code == "UNREACHABLE" {
				unreachable = append(unreachable, name)
			}
			for _, d := range scope.Disks {
				if d.Zone != "" {
					disks = append(disks, diskOf(d))
				}
			}
		}
	})
	return disks, unreachable, classify(err)
}

// incomplete returns the error for a list that lacks some zones, or nil if all answered.
func incomplete(unreachable []string) error {
	if len(unreachable) == 0 {
		return nil
	}
	slices.Sort(unreachable)
	return backends.ErrUnavailable.Errorf("%s cannot list the disks in %s; try again", serviceName, strings.Join(slices.Compact(unreachable), ", "))
}

func (c cloud) List(ctx context.Context) ([]clouddisk.Disk, error) {
	disks, unreachable, err := c.list(ctx, "")
	return disks, cmp.Or(err, incomplete(unreachable))
}

// Find returns the disk with the name. Unreachable zones are an error only if no other zone has it.
func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	disks, unreachable, err := c.list(ctx, fmt.Sprintf("name = %q", name))
	disks = slices.DeleteFunc(disks, func(d clouddisk.Disk) bool { return d.Name != name }) // formatting and deletion depend on this, so do not trust the filter
	// A list that changes between its pages may show one disk twice.
	disks = slices.CompactFunc(disks, func(a, b clouddisk.Disk) bool { return a.ID == b.ID })
	switch {
	case err != nil:
		return clouddisk.Disk{}, err
	case len(disks) == 0:
		return clouddisk.Disk{}, cmp.Or(incomplete(unreachable), backends.ErrNotFound.Errorf("project %s has no zonal disk %s", c.project, name))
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
		return clouddisk.Disk{}, classify(err)
	}
	return diskOf(d), nil
}

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	zone, err := clouddisk.ChooseZone(s, func() ([]string, error) { return c.zonesWithInstances(ctx) })
	if err != nil {
		return err
	}
	diskType := cmp.Or(s.Options["type"], defaultType)
	if err := c.checkMachine(ctx, zone, s.Node, diskType); err != nil {
		return err
	}
	disk := diskResource{
		Name: s.Key, SizeGb: s.Size / backends.GiB, Labels: tags, Description: "Stowage's volume " + s.Labels.Name,
		Type: "projects/" + c.project + "/zones/" + zone + "/diskTypes/" + diskType,
	}
	return classifySize(c.finish(ctx)(c.insert(ctx, zone, disk)), s.Size)
}

func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	return classify(c.finish(ctx)(c.setLabels(ctx, d.Zone, d.Name, tags, d.Version)))
}

// Resize calls disks.resize unless the new size also needs more provisioned performance. Only then does it call
// disks.update, which needs another permission.
func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	disk, err := c.getDisk(ctx, d.Zone, d.Name)
	if err != nil {
		return classify(err)
	}
	update, fields := resizeUpdate(disk, size/backends.GiB)
	if len(fields) > 1 {
		return classifySize(c.finish(ctx)(c.update(ctx, d.Zone, update, fields)), size)
	}
	return classifySize(c.finish(ctx)(c.resize(ctx, d.Zone, d.Name, update.SizeGb)), size)
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if err := c.finish(ctx)(c.remove(ctx, d.Zone, d.Name)); !isMissing(err) {
		return classify(err)
	}
	return nil
}

func (c cloud) source(d clouddisk.Disk) string {
	return "projects/" + c.project + "/zones/" + d.Zone + "/disks/" + d.Name
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	attached := attachedDisk{Source: c.source(d), DeviceName: d.Name, Mode: "READ_WRITE"}
	err := c.finish(ctx)(c.attach(ctx, d.Zone, instance, attached))
	if isMissing(err) {
		return backends.ErrInvalid.Errorf("the disk is in zone %s, which has no instance %s; run the pod on a node there", d.Zone, instance)
	}
	if message := messageContaining(err, "disk type cannot be used by"); message != "" {
		return backends.ErrInvalid.Errorf("the instance %s can never attach this disk; run the pod on another kind of machine, or move its claim to a class with another type: %s", instance, message)
	}
	return classify(err)
}

// deviceName returns the device name of the disk's attachment, which was chosen by whoever attached it. It returns ""
// if the instance or the attachment is gone.
func (c cloud) deviceName(ctx context.Context, d clouddisk.Disk) (string, error) {
	instance, err := c.getInstance(ctx, d.Zone, d.AttachedTo)
	if isMissing(err) {
		return "", nil
	}
	if err != nil {
		return "", classify(err)
	}
	if i := slices.IndexFunc(instance.Disks, func(a attachedDisk) bool { return strings.HasSuffix(a.Source, c.source(d)) }); i >= 0 {
		return instance.Disks[i].DeviceName, nil
	}
	return "", nil
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	device, err := c.deviceName(ctx, d)
	if device == "" {
		return err
	}
	if err := c.finish(ctx)(c.detach(ctx, d.Zone, d.AttachedTo, device)); !isMissing(err) {
		return classify(err)
	}
	return nil
}

func (c cloud) Address(ctx context.Context, d clouddisk.Disk) (finder.Address, error) {
	device, err := c.deviceName(ctx, d)
	if device == "" && err == nil {
		err = fmt.Errorf("%w: the instance %s does not list the disk %s", clouddisk.ErrRaced, d.AttachedTo, d.ID)
	}
	return finder.Address{Serial: device}, err
}

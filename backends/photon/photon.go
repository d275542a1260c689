//go:build !lite

package photon

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/remote"
)

// diskSpec is the request to create a disk. Photon's tags are a set of strings, so Stowage writes its own as
// NAME=VALUE.
type diskSpec struct {
	Name       string   `json:"name"`
	Kind       string   `json:"kind"`
	Flavor     string   `json:"flavor"`
	CapacityGB int64    `json:"capacityGb"`
	Tags       []string `json:"tags"`
}

type disk struct {
	diskSpec
	ID        string   `json:"id"`
	State     string   `json:"state"`
	Datastore string   `json:"datastore"`
	VMs       []string `json:"vms"`
}

type machine struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

func (c cloud) projectPath(what string) string { return "/projects/" + c.settings["project"] + what }

func diskPath(id string) string { return "/disks/" + url.PathEscape(id) }

func machinePath(id string) string { return "/vms/" + url.PathEscape(id) }

func (d disk) common() clouddisk.Disk {
	result := clouddisk.Disk{ID: d.ID, Name: d.Name, Size: d.CapacityGB * backends.GiB, Tags: map[string]string{}, Status: d.State}
	for _, tag := range d.Tags {
		name, value, _ := strings.Cut(tag, "=")
		result.Tags[name] = value
	}
	switch {
	case d.State == "DETACHED", d.State == "ATTACHED" && len(d.VMs) > 0:
	case d.State == "ERROR" && d.Datastore == "": // a disk gets its datastore when creation succeeds
		result.State = clouddisk.CreateFailed
	case d.State == "ERROR":
		result.State = clouddisk.Broken
	case d.State == "CREATING", d.State == "DELETED", d.State == "ATTACHED":
		result.State = clouddisk.Changing
	default:
		result.State = clouddisk.Unknown
	}
	return result
}

func (c cloud) withAttachment(ctx context.Context, d disk) (clouddisk.Disk, error) {
	result := d.common()
	if len(d.VMs) == 0 {
		return result, nil
	}
	// The machine must exist: it cannot be deleted while it has a persistent disk.
	m, err := get[machine](ctx, c, machinePath(d.VMs[0]))
	result.AttachedTo = cmp.Or(backends.InstanceOf(m.Name), d.VMs[0])
	return result, err
}

func (c cloud) List(ctx context.Context) (disks []clouddisk.Disk, _ error) {
	all, err := list[disk](ctx, c, c.projectPath("/disks"), nil)
	for _, d := range all {
		disks = append(disks, d.common())
	}
	return disks, err
}

// creation returns the task that created a disk, or a zero task if that has expired.
func (c cloud) creation(ctx context.Context, d disk) (task, error) {
	tasks, err := list[task](ctx, c, diskPath(d.ID)+"/tasks", nil)
	if i := slices.IndexFunc(tasks, func(t task) bool { return t.Operation == "CREATE_DISK" }); i >= 0 {
		return tasks[i], nil
	}
	return task{}, err
}

// named returns the disks with the given name. If a host never answered a creation, the service leaves the disk
// CREATING for ever, so named reports such a disk as ERROR.
func (c cloud) named(ctx context.Context, name string) ([]disk, error) {
	found, err := list[disk](ctx, c, c.projectPath("/disks"), url.Values{"name": {name}})
	found = slices.DeleteFunc(found, func(d disk) bool { return d.Name != name })
	for i, d := range found {
		if d.State != "CREATING" {
			continue
		}
		if t, _ := c.creation(ctx, d); t.State == "ERROR" { // on an error the disk stays CREATING, and is read again
			found[i].State = "ERROR"
		}
	}
	return found, err
}

// creationTime returns a sort key that orders disks of the same name, oldest first. Only a disk's task records when it
// was created. A disk whose task has expired gets zero, since it is older than any that still has one.
func (c cloud) creationTime(ctx context.Context, d disk) (int64, error) {
	switch t, err := c.creation(ctx, d); {
	case errors.Is(err, errGone), d.common().State == clouddisk.CreateFailed:
		return math.MaxInt64, nil
	case t.ID == "" && d.State == "CREATING":
		return math.MaxInt64 - 1, err // its task is about to be queued
	default:
		return t.QueuedTime, err
	}
}

// oldest returns the oldest disk with the name. If two machines have raced to create it, all of them then agree on
// which one to use.
func (c cloud) oldest(ctx context.Context, name string) (disk, error) {
	found, err := c.named(ctx, name)
	switch len(found) {
	case 0:
		return disk{}, cmp.Or(err, backends.ErrNotFound.Errorf("the project has no disk named %s", name))
	case 1:
		return found[0], nil
	}
	created := map[string]int64{}
	for _, d := range found {
		if created[d.ID], err = c.creationTime(ctx, d); err != nil {
			return disk{}, err
		}
	}
	slices.SortFunc(found, func(a, b disk) int {
		return cmp.Or(cmp.Compare(created[a.ID], created[b.ID]), strings.Compare(a.ID, b.ID))
	})
	if created[found[1].ID] == 0 {
		return disk{}, backends.ErrConflict.Errorf("the disks %s and %s are both named %s, so neither is used; delete the one that is not the volume", found[0].ID, found[1].ID, name)
	}
	return found[0], nil
}

func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	d, err := c.oldest(ctx, name)
	if err != nil {
		return clouddisk.Disk{}, err
	}
	return c.withAttachment(ctx, d)
}

func (c cloud) Existing(ctx context.Context, id string) (clouddisk.Disk, error) {
	if !remote.IsUUID(id) {
		return clouddisk.Disk{}, backends.ErrInvalid.Errorf("existing is a disk's id, since names are not unique, and %s is not one", backends.Quote(id))
	}
	d, err := get[disk](ctx, c, diskPath(id))
	if errors.Is(err, errGone) {
		err = backends.ErrNotFound.Errorf("%s has no disk %s", serviceName, id)
	}
	if err != nil {
		return clouddisk.Disk{}, err
	}
	return c.withAttachment(ctx, d)
}

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	spec := diskSpec{Name: s.Key, Kind: "persistent-disk", Flavor: cmp.Or(s.Options["flavor"], c.settings["defaultFlavor"]), CapacityGB: s.Size / backends.GiB}
	if spec.Flavor == "" {
		return backends.ErrInvalid.Errorf("a disk needs a flavor; give the class the parameter flavor, or the pool the setting defaultFlavor")
	}
	for name, value := range tags {
		spec.Tags = append(spec.Tags, name+"="+value)
	}
	id, err := c.run(ctx, remote.Request{Method: http.MethodPost, Path: c.projectPath("/disks"), Body: spec})
	if err != nil {
		return err
	}
	// Another machine may have created a disk of this name at the same time. Everyone uses the oldest, so delete this
	// one if it is not that.
	if first, err := c.oldest(ctx, s.Key); err != nil || first.ID == id {
		return err
	}
	return c.Delete(ctx, clouddisk.Disk{ID: id})
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if _, err := c.run(ctx, remote.Request{Method: http.MethodDelete, Path: diskPath(d.ID)}); !errors.Is(err, errGone) {
		return err
	}
	return nil
}

func (c cloud) operate(ctx context.Context, machineID, operation, diskID string) error {
	_, err := c.run(ctx, remote.Request{Method: http.MethodPost, Path: machinePath(machineID) + operation, Body: map[string]string{"diskId": diskID}})
	return err
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	found, err := list[machine](ctx, c, c.projectPath("/vms"), nil)
	found = slices.DeleteFunc(found, func(m machine) bool { return backends.InstanceOf(m.Name) != instance })
	if len(found) != 1 {
		return cmp.Or(err, backends.ErrInvalid.Errorf("the project has %d machines named %s; a node must have the name of exactly one", len(found), instance))
	}
	return c.operate(ctx, found[0].ID, "/attach_disk", d.ID)
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	now, err := get[disk](ctx, c, diskPath(d.ID))
	if err != nil {
		return err
	}
	if held, err := c.withAttachment(ctx, now); err != nil || held.AttachedTo != d.AttachedTo {
		return err
	}
	return c.operate(ctx, now.VMs[0], "/detach_disk", d.ID)
}

// Address gives the disk's ID as its WWN, because Photon's host agent sets the virtual disk's UUID to that ID.
func (cloud) Address(_ context.Context, d clouddisk.Disk) (finder.Address, error) {
	return finder.Address{WWN: strings.ReplaceAll(d.ID, "-", "")}, nil
}

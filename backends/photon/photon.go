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

// diskSpec is what is chosen of a disk. Its tags are a set of strings, ours being NAME=VALUE.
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
	case d.State == "ERROR" && d.Datastore == "": // it gets one when its creation succeeds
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

func (c cloud) withHolder(ctx context.Context, d disk) (clouddisk.Disk, error) {
	result := d.common()
	if len(d.VMs) == 0 {
		return result, nil
	}
	// A machine cannot be deleted while it has a persistent disk.
	m, err := get[machine](ctx, c, machinePath(d.VMs[0]))
	result.Holder = cmp.Or(backends.InstanceOf(m.Name), d.VMs[0])
	return result, err
}

func (c cloud) List(ctx context.Context) (disks []clouddisk.Disk, _ error) {
	all, err := list[disk](ctx, c, c.projectPath("/disks"), nil)
	for _, d := range all {
		disks = append(disks, d.common())
	}
	return disks, err
}

// creation returns the task that made a disk, which is zero once it has expired.
func (c cloud) creation(ctx context.Context, d disk) (task, error) {
	tasks, err := list[task](ctx, c, diskPath(d.ID)+"/tasks", nil)
	if i := slices.IndexFunc(tasks, func(t task) bool { return t.Operation == "CREATE_DISK" }); i >= 0 {
		return tasks[i], nil
	}
	return task{}, err
}

// named shows as ERROR a disk whose host did not answer its creation, which
// the service leaves CREATING for ever.
func (c cloud) named(ctx context.Context, name string) ([]disk, error) {
	found, err := list[disk](ctx, c, c.projectPath("/disks"), url.Values{"name": {name}})
	found = slices.DeleteFunc(found, func(d disk) bool { return d.Name != name })
	for i, d := range found {
		if d.State != "CREATING" {
			continue
		}
		if t, _ := c.creation(ctx, d); t.State == "ERROR" { // failing that, it is looked at again
			found[i].State = "ERROR"
		}
	}
	return found, err
}

// birth orders namesakes, the oldest first. Only its task says when a disk was
// made, and one whose task has expired is older than any that has one.
func (c cloud) birth(ctx context.Context, d disk) (int64, error) {
	switch t, err := c.creation(ctx, d); {
	case errors.Is(err, errGone), d.common().State == clouddisk.CreateFailed:
		return math.MaxInt64, nil
	case t.ID == "" && d.State == "CREATING":
		return math.MaxInt64 - 1, err // its task is about to be queued
	default:
		return t.QueuedTime, err
	}
}

// oldest is the disk that all agree on while two that raced to create one are both there.
func (c cloud) oldest(ctx context.Context, name string) (disk, error) {
	found, err := c.named(ctx, name)
	switch len(found) {
	case 0:
		return disk{}, cmp.Or(err, backends.ErrNotFound.Errorf("the project has no disk named %s", name))
	case 1:
		return found[0], nil
	}
	births := map[string]int64{}
	for _, d := range found {
		if births[d.ID], err = c.birth(ctx, d); err != nil {
			return disk{}, err
		}
	}
	slices.SortFunc(found, func(a, b disk) int {
		return cmp.Or(cmp.Compare(births[a.ID], births[b.ID]), strings.Compare(a.ID, b.ID))
	})
	if births[found[1].ID] == 0 {
		return disk{}, backends.ErrConflict.Errorf("the disks %s and %s are both named %s, so neither is used; delete the one that is not the volume", found[0].ID, found[1].ID, name)
	}
	return found[0], nil
}

func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	d, err := c.oldest(ctx, name)
	if err != nil {
		return clouddisk.Disk{}, err
	}
	return c.withHolder(ctx, d)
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
	return c.withHolder(ctx, d)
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
	// Nothing stopped another machine from making one too. Nobody uses the younger.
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
	if held, err := c.withHolder(ctx, now); err != nil || held.Holder != d.Holder {
		return err
	}
	return c.operate(ctx, now.VMs[0], "/detach_disk", d.ID)
}

// Address relies on the host's agent, which makes a disk's id its UUID.
func (cloud) Address(_ context.Context, d clouddisk.Disk) (finder.Address, error) {
	return finder.Address{WWN: strings.ReplaceAll(d.ID, "-", "")}, nil
}

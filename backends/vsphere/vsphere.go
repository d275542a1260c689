//go:build !lite

package vsphere

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/object"
	vimsession "github.com/vmware/govmomi/session"
	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

const (
	serviceName = "vCenter"
	kibibyte    = 1 << 10
)

// cloud is one session with vCenter. A disk's ID is its first path, "[DATASTORE] DIRECTORY/NAME.vmdk", even after it
// has been moved.
type cloud struct {
	client     *vim25.Client
	finder     *find.Finder
	datacenter *object.Datacenter
	home       *object.Datastore
	pool       string

	// seen has the last look-up of each disk, by its Name. Every change to a disk follows a look-up in the same
	// session.
	seen map[string]lookupResult
}

var (
	_ clouddisk.Editor   = cloud{}
	_ clouddisk.Verifier = cloud{}
)

func connect(ctx context.Context, config clouddisk.Config) (clouddisk.Cloud, error) {
	password, err := config.ReadSetting("passwordFile")
	if err != nil {
		return nil, err
	}
	address, err := url.Parse(config.Settings["url"])
	if err != nil {
		return nil, err
	}
	address.Path = cmp.Or(strings.TrimSuffix(address.Path, "/"), vim25.Path)
	soapClient := soap.NewClient(address, false)
	if soapClient.Transport, err = remote.Transport(config.Store, nil); err != nil {
		return nil, err
	}
	c := cloud{pool: config.Pool, seen: map[string]lookupResult{}}
	if c.client, err = vim25.NewClient(ctx, soapClient); err != nil {
		return nil, classify(err)
	}
	login := url.UserPassword(config.Settings["user"], string(bytes.TrimRight(password, "\r\n")))
	if err := vimsession.NewManager(c.client).Login(ctx, login); err != nil {
		return nil, classify(err)
	}
	c.finder = find.NewFinder(c.client)
	if c.datacenter, err = c.finder.Datacenter(ctx, config.Settings["datacenter"]); err == nil {
		c.home, err = c.finder.SetDatacenter(c.datacenter).Datastore(ctx, config.Settings["defaultDatastore"])
	}
	if err != nil {
		c.Close(ctx)
		return nil, classify(err)
	}
	return c, nil
}

// Close logs out, since a vCenter has room for only so many sessions.
func (c cloud) Close(ctx context.Context) { _ = vimsession.NewManager(c.client).Logout(ctx) }

// classify gives one of vSphere's faults the kind of error that it is for Stowage.
func classify(err error) error {
	is := func(kinds ...types.BaseMethodFault) bool {
		return slices.ContainsFunc(kinds, func(kind types.BaseMethodFault) bool { return fault.Is(err, kind) })
	}
	switch {
	case err == nil:
		return nil
	case is(&types.ConcurrentAccess{}, &types.TaskInProgress{}, &types.FileAlreadyExists{}):
		return fmt.Errorf("%w: %w", clouddisk.ErrRaced, err)
	case is(&types.InvalidLogin{}, &types.NoPermission{}, &types.NotAuthenticated{}):
		return remote.Classify(serviceName, http.StatusForbidden, err)
	case is(&types.NoDiskSpace{}):
		return backends.ErrNoSpace.Errorf("the datastore is full: %w", err)
	case is(&types.FileLocked{}):
		return backends.ErrInUse.Errorf("a virtual machine has the disk: %w", err)
	case errors.As(err, new(*find.NotFoundError)):
		return backends.ErrInvalid.Errorf("%s has no such thing: %w", serviceName, err)
	}
	return remote.Classify(serviceName, 0, err)
}

// finish returns a function that waits for the task which a call has started.
func finish(ctx context.Context) func(*object.Task, error) error {
	return func(task *object.Task, err error) error {
		if err != nil {
			return err
		}
		return task.WaitEx(ctx)
	}
}

func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	d, err := c.readEntry(ctx, name)
	if err == nil {
		err = c.locate(ctx, &d)
	}
	return d, err
}

func (c cloud) Existing(ctx context.Context, reference string) (clouddisk.Disk, error) {
	place, err := parsePath(reference)
	if err != nil {
		return clouddisk.Disk{}, err
	}
	d, err := c.readEntry(ctx, backends.Key(c.pool, place.String()))
	if d.ID = place.String(); err != nil && !errors.Is(err, backends.ErrNotFound) {
		return d, err
	}
	if err = c.locate(ctx, &d); err == nil && d.State == clouddisk.Broken {
		err = backends.ErrNotFound.Errorf("there is no disk %s: %s", d.ID, d.Remedy)
	}
	return d, err
}

// Create writes the entry first, so that no disk is ever without one.
func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) (err error) {
	datastore := c.home
	if name := s.Options["datastore"]; name != "" {
		if datastore, err = c.finder.Datastore(ctx, name); err != nil {
			return classify(err)
		}
	}
	d := clouddisk.Disk{ID: datastore.Path(c.directory() + "/" + s.Key + ".vmdk"), Name: s.Key}
	if err := c.makeDirectory(ctx, datastore); err != nil {
		return err
	}
	if err := c.writeFile(ctx, d.Name+entrySuffix, entry{d.ID, tags}, false); err != nil {
		return err
	}
	// An earlier release leaves the location file behind when it deletes a volume of this name.
	if err := c.removeFile(ctx, d.Name+locationSuffix); err != nil {
		return err
	}
	format := map[string]types.VirtualDiskType{"zeroedthick": types.VirtualDiskTypePreallocated, "eagerzeroedthick": types.VirtualDiskTypeEagerZeroedThick}
	spec := &types.FileBackedVirtualDiskSpec{CapacityKb: s.Size / kibibyte, VirtualDiskSpec: types.VirtualDiskSpec{
		DiskType:    string(cmp.Or(format[s.Options["diskformat"]], types.VirtualDiskTypeThin)),
		AdapterType: string(types.VirtualDiskAdapterTypeLsiLogic),
	}}
	return classify(finish(ctx)(object.NewVirtualDiskManager(c.client).CreateVirtualDisk(ctx, d.ID, c.datacenter, spec)))
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	if d.Size > 0 {
		err := finish(ctx)(object.NewVirtualDiskManager(c.client).DeleteVirtualDisk(ctx, c.seen[d.Name].file.path, c.datacenter))
		if err != nil && !fault.Is(err, &types.FileNotFound{}) {
			return classify(err)
		}
	}
	if err := c.removeFile(ctx, d.Name+locationSuffix); err != nil {
		return err
	}
	return c.removeFile(ctx, d.Name+entrySuffix)
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	if d.AttachedTo == "" {
		return classify(finish(ctx)(object.NewVirtualDiskManager(c.client).ExtendVirtualDisk(ctx, c.seen[d.Name].file.path, c.datacenter, size/kibibyte, new(false))))
	}
	a, err := c.attachmentOf(d)
	if err != nil {
		return err
	}
	a.device.CapacityInBytes, a.device.CapacityInKB = size, size/kibibyte
	return c.reconfigure(ctx, a.machine, types.VirtualDeviceConfigSpecOperationEdit, a.device)
}

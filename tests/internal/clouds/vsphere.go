package clouds

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmware/govmomi"
	"github.com/vmware/govmomi/find"
	vim "github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
)

// VSphere is govmomi's simulator, made stricter. "The reference" in these files is
// that of the vSphere Web Services API, and "in-tree" is kubernetes/legacy-cloud-providers.
type VSphere struct {
	*Cloud

	// RefuseUploads fails every write of a file that is not a disk.
	RefuseUploads atomic.Bool

	t          testing.TB
	model      *simulator.Model
	client     *vim25.Client
	datacenter *vim.Datacenter
	machines   map[string]*vim.VirtualMachine
	vsan       *simulator.Datastore

	// state guards what follows. The simulator answers outside the cloud's mutex.
	state        sync.Mutex
	disks        map[string]*vmdk // by the path that a machine would report
	usedVersions map[string]bool
	expired      bool
	vanishing    int
}

// vmdk is what govmomi's simulator does not keep of a disk.
type vmdk struct {
	uuid           [16]byte
	size           int64
	format, holder string
}

// id names the disk to Machines, wherever its file is.
func (d *vmdk) id() string { return fmt.Sprintf("%x", d.uuid) }

// NewVSphere starts a vCenter with the datacenter DC0. Its datastores are LocalDS_0,
// LocalDS_1 in the datastore cluster Pod, and LocalDS_2, which is vSAN.
func NewVSphere(t testing.TB, machines *Machines) *VSphere {
	c, server := listen(t, machines)
	model := simulator.VPX()
	model.Cluster, model.Datastore, model.Machine = 0, 3, len(machines.Zones)
	require.NoError(t, model.Create())
	c.Secret = `a,b$c!d "e'f\g`
	model.Service.Listen = &url.URL{Host: "127.0.0.1:0", User: url.UserPassword("kube", c.Secret)}
	inner := model.Service.NewServer()
	t.Cleanup(inner.Close)
	c.Pool = fmt.Sprintf("backend: vsphere\nsettings: {url: '%s', user: kube, datacenter: DC0, defaultDatastore: LocalDS_0, caFile: %s, passwordFile: %s}\n",
		c.url, c.caFile, c.writeFile(t, "credentials", c.Secret+"\n"))

	client, err := govmomi.NewClient(t.Context(), inner.URL, true)
	require.NoError(t, err)
	v := &VSphere{
		Cloud: c, t: t, model: model, client: client.Client,
		machines: map[string]*vim.VirtualMachine{}, disks: map[string]*vmdk{}, usedVersions: map[string]bool{},
	}
	v.arrangeInventory()
	model.Map().Handler = v.intercept

	c.Disks, c.DestroyMachine, c.Share = v.count, v.unregister, v.share
	c.AddDisk = func(name string) (string, string) {
		file := "[LocalDS_1] " + name + ".vmdk"
		return file, v.AddDiskAt(file)
	}
	c.FailsChanges = true
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: inner.URL.Host})
	c.serve(server, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut && v.RefuseUploads.Load() {
			w.WriteHeader(http.StatusInternalServerError)
			return
		}
		c.unlocked(func() { proxy.ServeHTTP(w, r) })
	}),
		func(_ *http.Request, body []byte) bool {
			return bytes.Contains(body, []byte("<CreateVirtualDisk_Task"))
		},
		func() { v.expired = true })
	return v
}

func (v *VSphere) finish(task *vim.Task, err error) {
	require.NoError(v.t, err)
	require.NoError(v.t, task.WaitEx(v.t.Context()))
}

func (v *VSphere) arrangeInventory() {
	ctx, inventory := v.t.Context(), find.NewFinder(v.client)
	var err error
	v.datacenter, err = inventory.Datacenter(ctx, "DC0")
	require.NoError(v.t, err)
	all, err := inventory.SetDatacenter(v.datacenter).VirtualMachineList(ctx, "*")
	require.NoError(v.t, err)
	for i, name := range slices.Sorted(maps.Keys(v.Zones)) {
		v.machines[name] = all[i]
		v.finish(all[i].Rename(ctx, name))
		v.finish(all[i].Reconfigure(ctx, types.VirtualMachineConfigSpec{Flags: &types.VirtualMachineFlagInfo{DiskUuidEnabled: new(true)}}))
	}

	folders, err := v.datacenter.Folders(ctx)
	require.NoError(v.t, err)
	pod, err := folders.DatastoreFolder.CreateStoragePod(ctx, "Pod")
	require.NoError(v.t, err)
	member, err := inventory.Datastore(ctx, "LocalDS_1")
	require.NoError(v.t, err)
	v.finish(pod.MoveInto(ctx, []types.ManagedObjectReference{member.Reference()}))

	// govmomi's simulator gives the top folders of such a datastore UUIDs. The
	// capability is how govmomi tells one (vapi/library/finder/path.go).
	vsan, err := inventory.Datastore(ctx, "LocalDS_2")
	require.NoError(v.t, err)
	v.vsan, _ = v.model.Map().Get(vsan.Reference()).(*simulator.Datastore)
	v.vsan.Summary.Type, v.vsan.Summary.Url = "vsan", strings.TrimSuffix(v.vsan.Summary.Url, "/")+"/"
	v.vsan.Capability.TopLevelDirectoryCreateSupported = new(false)
}

// reported is a path as a machine has it: with no datastore cluster (in-tree, vclib/utils.go),
// and on vSAN with the UUID of the top folder (in-tree, getcanonicalVolumePath in vsphere_util.go).
func (v *VSphere) reported(ctx *simulator.Context, file string) string {
	var place vim.DatastorePath
	place.FromString(file)
	if place.Datastore = path.Base(place.Datastore); place.Datastore == v.vsan.Name {
		request := &types.ConvertNamespacePathToUuidPath{Datacenter: new(v.datacenter.Reference()), NamespaceUrl: v.vsan.Summary.Url + place.Path}
		place.Path = strings.TrimPrefix(convertedPath(ctx, request), v.vsan.Summary.Url)
	}
	return place.String()
}

// intercept sees each call first. It may refuse it, or have another object answer.
func (v *VSphere) intercept(ctx *simulator.Context, m *simulator.Method) (mo.Reference, types.BaseMethodFault) {
	v.mutex.Lock()
	defer v.mutex.Unlock()
	v.state.Lock()
	defer v.state.Unlock()
	// The reference has NotAuthenticated for any call of a session that has ended.
	if m.Name == "Login" {
		v.expired = false
	} else if v.expired && m.Name != "RetrieveServiceContent" {
		return nil, &types.NotAuthenticated{}
	}
	updateEverySession(ctx, m)
	switch request := m.Body.(type) {
	case *types.CreateVirtualDisk_Task:
		if take(&v.faults.FailLate) {
			return replace(m, nil, &types.FileFault{}), nil
		}
		v.create(v.reported(ctx, request.Name), request.Spec)
	case *types.ExtendVirtualDisk_Task:
		return v.changeFile(m, v.reported(ctx, request.Name), func(_ string, d *vmdk) { v.setSize(d, request.NewCapacityKb<<10) })
	case *types.DeleteVirtualDisk_Task:
		return v.changeFile(m, v.reported(ctx, request.Name), func(file string, d *vmdk) {
			delete(v.disks, file)
			v.destroy(d.id())
		})
	case *types.QueryVirtualDiskUuid:
		if d := v.disks[v.reported(ctx, request.Name)]; d != nil {
			// In pairs of digits, unlike a machine's (in-tree, formatVirtualDiskUUID in vclib/utils.go).
			return replace(m, fmt.Sprintf("% X-% x", d.uuid[:8], d.uuid[8:]), nil), nil
		}
	case *types.SearchDatastore_Task:
		if len(request.SearchSpec.Query) > 0 {
			return replace(m, v.search(ctx, request), nil), nil
		}
	case *types.RetrievePropertiesEx:
		if v.vanishing > 0 && request.SpecSet[0].ObjectSet[0].Obj.Type == "ContainerView" {
			v.vanishing--
			return nil, &types.ManagedObjectNotFound{Obj: types.ManagedObjectReference{Type: "VirtualMachine", Value: "vm-2284"}}
		}
	case *types.ReconfigVM_Task:
		machine, _ := ctx.Map.Get(m.This).(*simulator.VirtualMachine)
		if fault := v.reconfigure(ctx, machine, request.Spec); fault != nil {
			return replace(m, nil, fault), nil
		}
	}
	return nil, nil
}

func (v *VSphere) create(file string, given types.BaseVirtualDiskSpec) {
	if spec, _ := given.(*types.FileBackedVirtualDiskSpec); v.disks[file] == nil {
		d := &vmdk{format: spec.DiskType, uuid: [16]byte{0x60, 0x00, 0xc2, 0x9a}}
		_, _ = rand.Read(d.uuid[4:])
		v.disks[file] = d
		v.setSize(d, spec.CapacityKb<<10)
	}
}

// changeFile refuses the file of a running machine, which is locked (terraform-provider-vsphere, issue 2275).
func (v *VSphere) changeFile(m *simulator.Method, file string, change func(string, *vmdk)) (mo.Reference, types.BaseMethodFault) {
	switch d := v.disks[file]; {
	case d == nil:
	case d.holder != "":
		return nil, &types.FileLocked{}
	case take(&v.faults.FailChange):
		return replace(m, nil, &types.FileFault{}), nil
	default:
		change(file, d)
	}
	return nil, nil
}

func (v *VSphere) setSize(d *vmdk, size int64) {
	d.size = size
	v.size(d.id(), size)
}

// search answers a VmDiskFileQuery, for which the reference has the disk's capacity.
func (v *VSphere) search(ctx *simulator.Context, request *types.SearchDatastore_Task) (results types.HostDatastoreBrowserSearchResults) {
	var place vim.DatastorePath
	place.FromString(request.DatastorePath)
	place.Path = path.Join(place.Path, request.SearchSpec.MatchPattern[0])
	if d := v.disks[v.reported(ctx, place.String())]; d != nil {
		results.File = append(results.File, &types.VmDiskFileInfo{CapacityKb: d.size >> 10})
	}
	return results
}

func (v *VSphere) reconfigure(ctx *simulator.Context, machine *simulator.VirtualMachine, spec types.VirtualMachineConfigSpec) types.BaseMethodFault {
	change := spec.DeviceChange[0].GetVirtualDeviceConfigSpec()
	device, _ := change.Device.(*types.VirtualDisk)
	backing, _ := device.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
	backing.FileName = v.reported(ctx, backing.FileName)
	d, version := v.disks[backing.FileName], machine.Name+spec.ChangeVersion
	sameUnit := func(other types.BaseVirtualDevice) bool {
		o := other.GetVirtualDevice()
		return o.ControllerKey == device.ControllerKey && *o.UnitNumber == *device.UnitNumber
	}
	switch adds := change.Operation == types.VirtualDeviceConfigSpecOperationAdd; {
	case spec.ChangeVersion != "" && (spec.ChangeVersion != machine.Config.ChangeVersion || v.usedVersions[version]):
		return &types.ConcurrentAccess{} // the reference, on VirtualMachineConfigSpec.changeVersion
	case change.FileOperation != "":
		return &types.InvalidDeviceOperation{} // a real one would create or destroy the file
	case d == nil:
		return &types.FileNotFound{}
	case adds && take(&v.faults.FailLate), !adds && take(&v.faults.FailChange):
		return &types.GenericVmConfigFault{}
	case change.Operation == types.VirtualDeviceConfigSpecOperationRemove:
		if d.holder == machine.Name {
			v.detach(d.id())
			d.holder = ""
		}
	case change.Operation == types.VirtualDeviceConfigSpecOperationEdit:
		v.setSize(d, device.CapacityInBytes)
	case d.holder != "":
		return &types.FileLocked{} // vsphere-storage-for-docker, issue 89
	case *device.UnitNumber == 7 || slices.ContainsFunc(machine.Config.Hardware.Device, sameUnit):
		return &types.InvalidDeviceSpec{} // the reference, on unitNumber and scsiCtlrUnitNumber
	default:
		// The guest sees the UUID as the WWN (Kubernetes, pkg/volume/vsphere_volume).
		backing.Uuid, d.holder = fmt.Sprintf("%X-%x-%x-%x-%x", d.uuid[:4], d.uuid[4:6], d.uuid[6:8], d.uuid[8:10], d.uuid[10:]), machine.Name
		v.attach(machine.Name, d.id(), "", wwnPage(d.id()))
	}
	v.usedVersions[version] = true
	return nil
}

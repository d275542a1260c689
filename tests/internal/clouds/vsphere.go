package clouds

import (
	"bytes"
	"crypto/md5"
	"fmt"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmware/govmomi"
	"github.com/vmware/govmomi/find"
	vim "github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
)

// vcenter is govmomi's simulator, made as strict as the vSphere Web Services
// API reference has it: changeVersion is enforced, a unit has one disk, and an
// attached disk is locked. It also gains the capacity of a disk's file.
type vcenter struct {
	*Cloud

	// state guards what follows. The simulator answers outside the cloud's mutex.
	state        sync.Mutex
	sizes        map[string]int64
	holders      map[string]string
	usedVersions map[string]bool
	expired      bool
}

// NewVSphere starts a vCenter with the datacenter DC0, and the datastores LocalDS_0 and LocalDS_1.
func NewVSphere(t testing.TB, machines *Machines) *Cloud {
	c, server := listen(t, machines)
	v := &vcenter{Cloud: c, sizes: map[string]int64{}, holders: map[string]string{}, usedVersions: map[string]bool{}}
	model := simulator.VPX()
	model.Cluster, model.Datastore, model.Machine = 0, 2, len(machines.Zones)
	require.NoError(t, model.Create())
	c.Secret = `a,b$c!d "e'f\g`
	model.Service.Listen = &url.URL{Host: "127.0.0.1:0", User: url.UserPassword("kube", c.Secret)}
	inner := model.Service.NewServer()
	t.Cleanup(inner.Close)
	c.Pool = fmt.Sprintf("backend: vsphere\nsettings: {url: '%s', user: kube, datacenter: DC0, defaultDatastore: LocalDS_0, caFile: %s, passwordFile: %s}\n",
		c.url, c.caFile, c.writeFile(t, "credentials", c.Secret+"\n"))

	ctx := t.Context()
	client, err := govmomi.NewClient(ctx, inner.URL, true)
	require.NoError(t, err)
	finish := func(task *vim.Task, err error) {
		require.NoError(t, err)
		require.NoError(t, task.WaitEx(ctx))
	}
	inventory := find.NewFinder(client.Client)
	datacenter, err := inventory.Datacenter(ctx, "DC0")
	require.NoError(t, err)
	all, err := inventory.SetDatacenter(datacenter).VirtualMachineList(ctx, "*")
	require.NoError(t, err)
	byName := map[string]*vim.VirtualMachine{}
	for i, name := range slices.Sorted(maps.Keys(machines.Zones)) {
		byName[name] = all[i]
		finish(all[i].Rename(ctx, name))
		finish(all[i].Reconfigure(ctx, types.VirtualMachineConfigSpec{Flags: &types.VirtualMachineFlagInfo{DiskUuidEnabled: new(true)}}))
	}
	model.Map().Handler = v.intercept

	c.Disks = func(prefix string) int {
		v.state.Lock()
		defer v.state.Unlock()
		return len(slices.DeleteFunc(slices.Collect(maps.Keys(v.sizes)), func(file string) bool { return !strings.HasPrefix(path.Base(file), prefix) }))
	}
	c.AddDisk = func(name string) (string, string) {
		file := "[LocalDS_1] " + name + ".vmdk"
		finish(vim.NewVirtualDiskManager(client.Client).CreateVirtualDisk(ctx, file, datacenter, &types.FileBackedVirtualDiskSpec{CapacityKb: gibibyte >> 10}))
		return file, v.file(file)
	}
	// Destroying a machine would destroy its disks, so an operator unregisters it.
	c.DestroyMachine = func(name string) {
		finish(byName[name].PowerOff(ctx))
		require.NoError(t, byName[name].Unregister(ctx))
		v.state.Lock()
		defer v.state.Unlock()
		for file, holder := range v.holders {
			if holder == name {
				v.detach(file)
				delete(v.holders, file)
			}
		}
	}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: inner.URL.Host})
	c.serve(server, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { c.unlocked(func() { proxy.ServeHTTP(w, r) }) }),
		func(_ *http.Request, body []byte) bool {
			return bytes.Contains(body, []byte("<CreateVirtualDisk_Task"))
		},
		func() { v.expired = true })
	return c
}

// intercept sees each call first. It may refuse it, or have another object answer.
func (v *vcenter) intercept(ctx *simulator.Context, m *simulator.Method) (mo.Reference, types.BaseMethodFault) {
	v.mutex.Lock()
	defer v.mutex.Unlock()
	v.state.Lock()
	defer v.state.Unlock()
	if m.Name == "Login" {
		v.expired = false
	} else if v.expired && m.Name != "RetrieveServiceContent" {
		return nil, &types.NotAuthenticated{}
	}
	switch request := m.Body.(type) {
	case *types.CreateVirtualDisk_Task:
		if take(&v.faults.FailLate) {
			return replace(m, nil, &types.FileFault{}), nil
		}
		if spec, _ := request.Spec.(*types.FileBackedVirtualDiskSpec); v.sizes[request.Name] == 0 {
			v.setSize(request.Name, spec.CapacityKb<<10)
		}
	case *types.ExtendVirtualDisk_Task:
		if v.holders[request.Name] != "" {
			return nil, &types.FileLocked{}
		}
		v.setSize(request.Name, request.NewCapacityKb<<10)
	case *types.DeleteVirtualDisk_Task:
		if v.holders[request.Name] != "" {
			return nil, &types.FileLocked{}
		}
		delete(v.sizes, request.Name)
		v.destroy(request.Name)
	case *types.SearchDatastore_Task:
		if len(request.SearchSpec.Query) > 0 {
			return replace(m, v.search(request), nil), nil
		}
	case *types.ReconfigVM_Task:
		machine, _ := ctx.Map.Get(m.This).(*simulator.VirtualMachine)
		if fault := v.reconfigure(machine, request.Spec); fault != nil {
			return replace(m, nil, fault), nil
		}
	}
	return nil, nil
}

func (v *vcenter) setSize(file string, size int64) {
	v.sizes[file] = size
	v.size(file, size)
}

func (v *vcenter) search(request *types.SearchDatastore_Task) (results types.HostDatastoreBrowserSearchResults) {
	var place vim.DatastorePath
	place.FromString(request.DatastorePath)
	place.Path = path.Join(place.Path, request.SearchSpec.MatchPattern[0])
	if size := v.sizes[place.String()]; size > 0 {
		results.File = append(results.File, &types.VmDiskFileInfo{CapacityKb: size >> 10})
	}
	return results
}

func (v *vcenter) reconfigure(machine *simulator.VirtualMachine, spec types.VirtualMachineConfigSpec) types.BaseMethodFault {
	change := spec.DeviceChange[0].GetVirtualDeviceConfigSpec()
	disk, _ := change.Device.(*types.VirtualDisk)
	backing, _ := disk.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
	file, version := backing.FileName, machine.Name+spec.ChangeVersion
	sameUnit := func(other types.BaseVirtualDevice) bool {
		o := other.GetVirtualDevice()
		return o.ControllerKey == disk.ControllerKey && *o.UnitNumber == *disk.UnitNumber
	}
	switch {
	case spec.ChangeVersion != "" && (spec.ChangeVersion != machine.Config.ChangeVersion || v.usedVersions[version]):
		return &types.ConcurrentAccess{}
	case change.FileOperation != "":
		return &types.InvalidDeviceOperation{} // a real one would create or destroy the file
	case change.Operation == types.VirtualDeviceConfigSpecOperationRemove:
		v.detach(file)
		delete(v.holders, file)
	case change.Operation == types.VirtualDeviceConfigSpecOperationEdit:
		v.setSize(file, disk.CapacityInBytes)
	case take(&v.faults.FailLate):
		return &types.GenericVmConfigFault{}
	case v.holders[file] != "":
		return &types.FileLocked{}
	case *disk.UnitNumber == 7 || slices.ContainsFunc(machine.Config.Hardware.Device, sameUnit):
		return &types.InvalidDeviceSpec{}
	default:
		wwn := fmt.Sprintf("6000c29%x", md5.Sum([]byte(file)))[:32]
		backing.Uuid, v.holders[file] = "6000C29"+wwn[7:8]+"-"+wwn[8:], machine.Name
		v.attach(machine.Name, file, "", wwnPage(wwn))
	}
	v.usedVersions[version] = true
	return nil
}

// standIn answers in an object's place, with a task that has a fixed outcome.
type standIn struct {
	types.ManagedObjectReference
	result types.AnyType
	fault  types.BaseMethodFault
}

// replace also readdresses the call, or the simulator would prefer the object that it names.
func replace(m *simulator.Method, result types.AnyType, fault types.BaseMethodFault) *standIn {
	s := &standIn{m.This, result, fault}
	m.This.Value = "standIn"
	return s
}

func (s *standIn) run(ctx *simulator.Context) types.ManagedObjectReference {
	return simulator.CreateTask(s, "standIn", func(*simulator.Task) (types.AnyType, types.BaseMethodFault) { return s.result, s.fault }).Run(ctx)
}

func (s *standIn) SearchDatastoreTask(ctx *simulator.Context, _ *types.SearchDatastore_Task) soap.HasFault {
	return &methods.SearchDatastore_TaskBody{Res: &types.SearchDatastore_TaskResponse{Returnval: s.run(ctx)}}
}

func (s *standIn) CreateVirtualDiskTask(ctx *simulator.Context, _ *types.CreateVirtualDisk_Task) soap.HasFault {
	return &methods.CreateVirtualDisk_TaskBody{Res: &types.CreateVirtualDisk_TaskResponse{Returnval: s.run(ctx)}}
}

func (s *standIn) ReconfigVMTask(ctx *simulator.Context, _ *types.ReconfigVM_Task) soap.HasFault {
	return &methods.ReconfigVM_TaskBody{Res: &types.ReconfigVM_TaskResponse{Returnval: s.run(ctx)}}
}

package clouds

import (
	"crypto/rand"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	vim "github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/types"
)

// This file has what vCenter's administrator, or vCenter itself, does behind the driver's back.

// Formats returns the type of each disk, by its path.
func (v *VSphere) Formats() map[string]string {
	v.state.Lock()
	defer v.state.Unlock()
	formats := map[string]string{}
	for file, d := range v.disks {
		formats[file] = d.format
	}
	return formats
}

// Paths lists the disks.
func (v *VSphere) Paths() []string { return slices.Sorted(maps.Keys(v.Formats())) }

func (v *VSphere) count(prefix string) int {
	return len(slices.DeleteFunc(v.Paths(), func(file string) bool { return !strings.HasPrefix(path.Base(file), prefix) }))
}

func (v *VSphere) disk(file string) *vmdk {
	file = v.reported(&simulator.Context{Map: v.model.Map()}, file)
	v.state.Lock()
	defer v.state.Unlock()
	return v.disks[file]
}

func (v *VSphere) makeFolderOf(file string) {
	if strings.Contains(file, "/") {
		require.NoError(v.t, vim.NewFileManager(v.client).MakeDirectory(v.t.Context(), path.Dir(file), v.datacenter, true))
	}
}

// AddDiskAt makes a disk of 1 GiB, and returns the file that has its content.
func (v *VSphere) AddDiskAt(file string) string {
	v.makeFolderOf(file)
	v.finish(vim.NewVirtualDiskManager(v.client).CreateVirtualDisk(v.t.Context(), file, v.datacenter, &types.FileBackedVirtualDiskSpec{CapacityKb: gibibyte >> 10}))
	return v.file(v.disk(file).id())
}

// RemoveFile removes a file that is not a disk.
func (v *VSphere) RemoveFile(file string) {
	v.finish(vim.NewFileManager(v.client).DeleteDatastoreFile(v.t.Context(), file, v.datacenter))
}

// RemoveDisk destroys a disk.
func (v *VSphere) RemoveDisk(file string) {
	v.finish(vim.NewVirtualDiskManager(v.client).DeleteVirtualDisk(v.t.Context(), file, v.datacenter))
}

func (v *VSphere) moveFiles(from, to string) {
	v.makeFolderOf(to)
	v.finish(vim.NewVirtualDiskManager(v.client).MoveVirtualDisk(v.t.Context(), from, v.datacenter, to, v.datacenter, false))
	v.state.Lock()
	defer v.state.Unlock()
	v.disks[to] = v.disks[from]
	delete(v.disks, from)
}

func (v *VSphere) editMachine(name string, edit func(*simulator.VirtualMachine)) {
	machine, _ := v.model.Map().Get(v.machines[name].Reference()).(*simulator.VirtualMachine)
	v.model.Map().WithLock(&simulator.Context{Map: v.model.Map()}, machine, func() { edit(machine) })
}

// volumesOf leaves out a machine's system disk.
func volumesOf(machine *simulator.VirtualMachine) (devices []*types.VirtualDisk) {
	for _, device := range vim.VirtualDeviceList(machine.Config.Hardware.Device).SelectByType(&types.VirtualDisk{})[1:] {
		disk, _ := device.(*types.VirtualDisk)
		devices = append(devices, disk)
	}
	return devices
}

func backingOf(device *types.VirtualDisk) *types.VirtualDiskFlatVer2BackingInfo {
	backing, _ := device.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
	return backing
}

// StorageVMotion moves a machine's disks into its folder on a datastore, and names them after it
// (vsphere-csi-driver, issues 23 and 686). They keep their UUIDs (terraform-provider-vsphere, pull request 363).
func (v *VSphere) StorageVMotion(name, datastore string) {
	n := 0
	v.relocate(name, func() (to string) {
		for to == "" || v.disk(to) != nil {
			n++
			to = fmt.Sprintf("[%s] %s/%[2]s_%d.vmdk", datastore, name, n)
		}
		return to
	})
}

// MoveBack gives a machine's one volume a path again.
func (v *VSphere) MoveBack(name, file string) { v.relocate(name, func() string { return file }) }

func (v *VSphere) relocate(name string, nextPath func() string) {
	var devices []*types.VirtualDisk
	v.editMachine(name, func(machine *simulator.VirtualMachine) { devices = volumesOf(machine) })
	for _, device := range devices {
		backing, to := backingOf(device), nextPath()
		v.moveFiles(backing.FileName, to)
		v.editMachine(name, func(machine *simulator.VirtualMachine) {
			backing.FileName, machine.Config.ChangeVersion = to, rand.Text()
		})
	}
}

// CloneDisks lists on one machine copies of another's disks, until undo. The copies
// have the same UUIDs, as those of a cloned machine can (govmomi, issue 1682).
func (v *VSphere) CloneDisks(from, to string) (undo func()) {
	var copies, before []types.BaseVirtualDevice
	v.editMachine(from, func(machine *simulator.VirtualMachine) {
		for n, device := range volumesOf(machine) {
			clone, backing := *device, *backingOf(device)
			clone.Backing, backing.FileName = &backing, fmt.Sprintf("[LocalDS_0] %s/%[1]s_%d.vmdk", to, n+1)
			copies = append(copies, &clone)
		}
	})
	v.editMachine(to, func(machine *simulator.VirtualMachine) {
		before = machine.Config.Hardware.Device
		machine.Config.Hardware.Device = slices.Concat(before, copies)
	})
	return func() {
		v.editMachine(to, func(machine *simulator.VirtualMachine) { machine.Config.Hardware.Device = before })
	}
}

// share lists a disk on a second machine, which only powering on would refuse (rbvmomi, issue 129).
func (v *VSphere) share(prefix, name string) {
	var shared []types.BaseVirtualDevice
	for holder := range v.machines {
		v.editMachine(holder, func(machine *simulator.VirtualMachine) {
			for _, device := range volumesOf(machine) {
				if strings.HasPrefix(path.Base(backingOf(device).FileName), prefix) {
					shared = append(shared, new(*device))
				}
			}
		})
	}
	v.editMachine(name, func(machine *simulator.VirtualMachine) {
		machine.Config.Hardware.Device = slices.Concat(machine.Config.Hardware.Device, shared)
	})
}

// MakeInaccessible has a machine return no configuration, until undo (the reference, on VirtualMachineConnectionState).
func (v *VSphere) MakeInaccessible(name string) (undo func()) {
	var config *types.VirtualMachineConfigInfo
	v.editMachine(name, func(machine *simulator.VirtualMachine) {
		config, machine.Config, machine.Runtime.ConnectionState = machine.Config, nil, types.VirtualMachineConnectionStateInaccessible
	})
	return func() {
		v.editMachine(name, func(machine *simulator.VirtualMachine) {
			machine.Config, machine.Runtime.ConnectionState = config, types.VirtualMachineConnectionStateConnected
		})
	}
}

// FailListings makes the next n listings of machines fail, as when a machine is being deleted (govmomi, issue 1908). It
// returns how many of the failures from its previous call did not happen.
func (v *VSphere) FailListings(n int) (left int) {
	v.state.Lock()
	defer v.state.Unlock()
	left, v.vanishing = v.vanishing, n
	return left
}

// unregister is how an operator removes a machine, since destroying it would destroy its disks.
func (v *VSphere) unregister(name string) {
	v.finish(v.machines[name].PowerOff(v.t.Context()))
	require.NoError(v.t, v.machines[name].Unregister(v.t.Context()))
	v.state.Lock()
	defer v.state.Unlock()
	for _, d := range v.disks {
		if d.holder == name {
			v.detach(d.id())
			d.holder = ""
		}
	}
}

//go:build !lite

package vsphere

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/view"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
)

// A SCSI controller has sixteen units, and is itself the eighth.
const units, controllersUnit = 16, 7

type machine struct{ mo.VirtualMachine }

// machines reads the whole datacenter's, since a disk does not know who has it.
func (c cloud) machines(ctx context.Context, keep func(machine) bool) (found []machine, _ error) {
	kinds := []string{"VirtualMachine"}
	all, err := view.NewManager(c.client).CreateContainerView(ctx, c.datacenter.Reference(), kinds, true)
	if err != nil {
		return nil, explain(err)
	}
	var machines []mo.VirtualMachine // the view ends with the session
	err = all.Retrieve(ctx, kinds, []string{"name", "config.hardware.device", "config.changeVersion", "config.flags"}, &machines)
	for _, m := range machines {
		if m.Config != nil && keep(machine{m}) {
			found = append(found, machine{m})
		}
	}
	return found, explain(err)
}

// device also finds a disk that is under a snapshot.
func (m machine) device(d clouddisk.Disk) (*types.VirtualDisk, *types.VirtualDiskFlatVer2BackingInfo) {
	for _, device := range m.Config.Hardware.Device {
		disk, ok := device.(*types.VirtualDisk)
		if !ok {
			continue
		}
		top, _ := disk.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
		for backing := top; backing != nil; backing = backing.Parent {
			if backing.FileName == d.ID {
				return disk, top
			}
		}
	}
	return nil, nil
}

func (c cloud) holders(ctx context.Context, d clouddisk.Disk) ([]machine, error) {
	return c.machines(ctx, func(m machine) bool {
		device, _ := m.device(d)
		return device != nil
	})
}

func (c cloud) findHolder(ctx context.Context, d *clouddisk.Disk) error {
	holders, err := c.holders(ctx, *d)
	var names []string
	for _, m := range holders {
		names = append(names, cmp.Or(backends.InstanceOf(m.Name), m.Name))
		device, _ := m.device(*d)
		d.Size = max(d.Size, device.CapacityInBytes)
	}
	// Machines that are off can share one. Then it is no node's to use.
	d.Holder = strings.Join(names, " and ")
	return err
}

func (c cloud) holder(ctx context.Context, d clouddisk.Disk) (machine, error) {
	holders, err := c.holders(ctx, d)
	if err != nil || len(holders) != 1 || backends.InstanceOf(holders[0].Name) != d.Holder {
		return machine{}, cmp.Or(err, clouddisk.ErrRaced)
	}
	return holders[0], nil
}

// reconfigure is refused if the machine has changed since it was read, so two
// processes cannot take one unit. It names no file operation, and so never
// creates or destroys the disk's file.
func (c cloud) reconfigure(ctx context.Context, m machine, operation types.VirtualDeviceConfigSpecOperation, device *types.VirtualDisk) error {
	spec := types.VirtualMachineConfigSpec{
		ChangeVersion: m.Config.ChangeVersion,
		DeviceChange:  []types.BaseVirtualDeviceConfigSpec{&types.VirtualDeviceConfigSpec{Operation: operation, Device: device}},
	}
	return explain(finish(ctx)(object.NewVirtualMachine(c.client, m.Reference()).Reconfigure(ctx, spec)))
}

func (c cloud) reconfigureHolder(ctx context.Context, d clouddisk.Disk, operation types.VirtualDeviceConfigSpecOperation, edit func(*types.VirtualDisk)) error {
	m, err := c.holder(ctx, d)
	if err != nil {
		return err
	}
	device, _ := m.device(d)
	edit(device)
	return c.reconfigure(ctx, m, operation, device)
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	return c.reconfigureHolder(ctx, d, types.VirtualDeviceConfigSpecOperationRemove, func(*types.VirtualDisk) {})
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	found, err := c.machines(ctx, func(m machine) bool { return backends.InstanceOf(m.Name) == instance })
	if err != nil || len(found) != 1 {
		return cmp.Or(err, backends.ErrInvalid.Errorf("the datacenter has %d virtual machines named %s; a node must have the name of exactly one", len(found), instance))
	}
	m := found[0]
	if enabled := m.Config.Flags.DiskUuidEnabled; enabled == nil || !*enabled {
		return backends.ErrInvalid.Errorf("the virtual machine %s hides its disks' WWNs; set its disk.EnableUUID to TRUE, and power it off and on", m.Name)
	}
	if device, _ := m.device(d); device != nil {
		return clouddisk.ErrRaced
	}
	controller, unit, ok := m.freeUnit()
	if !ok {
		return backends.ErrNoSpace.Errorf("the SCSI controllers of the virtual machine %s are full; add one", m.Name)
	}
	return c.reconfigure(ctx, m, types.VirtualDeviceConfigSpecOperationAdd, &types.VirtualDisk{
		CapacityInBytes: d.Size,
		VirtualDevice: types.VirtualDevice{Key: -1, ControllerKey: controller, UnitNumber: &unit, Backing: &types.VirtualDiskFlatVer2BackingInfo{
			VirtualDeviceFileBackingInfo: types.VirtualDeviceFileBackingInfo{FileName: d.ID},
			// Or reverting the machine to a snapshot would revert the volume.
			DiskMode: string(types.VirtualDiskModeIndependent_persistent),
		}},
	})
}

func (m machine) freeUnit() (controller, unit int32, ok bool) {
	devices := m.Config.Hardware.Device
	for _, device := range devices {
		if _, isSCSI := device.(types.BaseVirtualSCSIController); !isSCSI {
			continue
		}
		controller = device.GetVirtualDevice().Key
		for unit = range int32(units) {
			taken := slices.ContainsFunc(devices, func(other types.BaseVirtualDevice) bool {
				o := other.GetVirtualDevice()
				return o.ControllerKey == controller && o.UnitNumber != nil && *o.UnitNumber == unit
			})
			if unit != controllersUnit && !taken {
				return controller, unit, true
			}
		}
	}
	return 0, 0, false
}

func (c cloud) Address(ctx context.Context, d clouddisk.Disk) (finder.Address, error) {
	m, err := c.holder(ctx, d)
	if err != nil {
		return finder.Address{}, err
	}
	_, backing := m.device(d)
	if backing.Uuid == "" {
		return finder.Address{}, backends.ErrUnavailable.Errorf("the disk %s has no UUID, and so no WWN to be found by", d.ID)
	}
	return finder.Address{WWN: strings.ReplaceAll(backing.Uuid, "-", "")}, nil
}

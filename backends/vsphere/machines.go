//go:build !lite

package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/view"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
)

// A SCSI controller has sixteen unit numbers, and takes number 7 itself.
const units, controllerUnit = 16, 7

const unreadableRemedy = "repair that machine, or remove it from the inventory once it is off"

// machine is a virtual machine. Its Config is nil if it is inaccessible or invalid, or is still being made.
type machine struct{ mo.VirtualMachine }

func (m machine) instance() string { return cmp.Or(backends.InstanceOf(m.Name), m.Name) }

func (m machine) describeUnreadable() string {
	return fmt.Sprintf("the virtual machine %s, which is %s and shows no configuration", m.Name, m.Runtime.ConnectionState)
}

// classifyMachine is classify for a call on machines. Such a call fails if one is being deleted at that moment, and
// can then be repeated.
func classifyMachine(err error) error {
	if fault.Is(err, &types.ManagedObjectNotFound{}) {
		return fmt.Errorf("%w: %w", clouddisk.ErrRaced, err)
	}
	return classify(err)
}

// machines returns all of the datacenter's virtual machines, because a disk does not record which of them it is
// attached to.
func (c cloud) machines(ctx context.Context) (found []machine, _ error) {
	kinds := []string{"VirtualMachine"}
	all, err := view.NewManager(c.client).CreateContainerView(ctx, c.datacenter.Reference(), kinds, true)
	if err != nil {
		return nil, classify(err)
	}
	var machines []mo.VirtualMachine // the view ends with the session
	err = all.Retrieve(ctx, kinds, []string{"name", "runtime.connectionState", "config.hardware.device", "config.changeVersion", "config.flags"}, &machines)
	for _, m := range machines {
		found = append(found, machine{m})
	}
	slices.SortFunc(found, func(a, b machine) int { return cmp.Compare(a.Name, b.Name) })
	return found, classifyMachine(err)
}

// machinesNamed returns the machines with an instance's name. It fails if the disks of any of them cannot be seen.
func (c cloud) machinesNamed(ctx context.Context, instance string) ([]machine, error) {
	all, err := c.machines(ctx)
	found := slices.DeleteFunc(all, func(m machine) bool { return m.instance() != instance })
	for _, m := range found {
		if m.Config == nil {
			return nil, backends.ErrUnavailable.Errorf("cannot see the disks of %s; %s", m.describeUnreadable(), unreadableRemedy)
		}
	}
	return found, err
}

// VerifyDetached fails if the instance's disks cannot be seen. A disk with no saved location would otherwise look
// detached from an inaccessible machine.
func (c cloud) VerifyDetached(ctx context.Context, _ clouddisk.Disk, instance string) error {
	_, err := c.machinesNamed(ctx, instance)
	return err
}

// attachment is one of the files behind a machine's disk, which has several if it is under a snapshot.
type attachment struct {
	machine
	device     *types.VirtualDisk
	path, uuid string
}

// attachments returns, for each virtual disk of the machines, the matching file that is nearest the base of its chain.
// That file stays when the machine's snapshots are removed.
func attachments(machines []machine, matches func(attachment) bool) (found []attachment) {
	for _, m := range machines {
		if m.Config == nil {
			continue
		}
		for _, device := range m.Config.Hardware.Device {
			disk, ok := device.(*types.VirtualDisk)
			if !ok {
				continue
			}
			var deepest []attachment
			for backing, _ := disk.Backing.(*types.VirtualDiskFlatVer2BackingInfo); backing != nil; backing = backing.Parent {
				if a := (attachment{m, disk, backing.FileName, plainUUID(backing.Uuid)}); matches(a) {
					deepest = []attachment{a}
				}
			}
			found = append(found, deepest...)
		}
	}
	return found
}

func (c cloud) attachmentOf(d clouddisk.Disk) (attachment, error) {
	for _, a := range c.seen[d.Name].attached {
		if a.instance() == d.AttachedTo {
			return a, nil
		}
	}
	return attachment{}, clouddisk.ErrRaced
}

// reconfigure adds, removes or edits a machine's disk. vSphere refuses it if the machine has changed since it was
// read, so two processes cannot take one unit number. It names no file operation, and so never creates or destroys the
// disk's file.
func (c cloud) reconfigure(ctx context.Context, m machine, operation types.VirtualDeviceConfigSpecOperation, device *types.VirtualDisk) error {
	spec := types.VirtualMachineConfigSpec{
		ChangeVersion: m.Config.ChangeVersion,
		DeviceChange:  []types.BaseVirtualDeviceConfigSpec{&types.VirtualDeviceConfigSpec{Operation: operation, Device: device}},
	}
	return classifyMachine(finish(ctx)(object.NewVirtualMachine(c.client, m.Reference()).Reconfigure(ctx, spec)))
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	seen := c.seen[d.Name]
	a, err := c.attachmentOf(d)
	if err = cmp.Or(err, seen.unsaved); err != nil {
		return err
	}
	if err := c.reconfigure(ctx, a.machine, types.VirtualDeviceConfigSpecOperationRemove, a.device); err != nil {
		return err
	}
	seen.location.Machine = ""
	_ = c.saveLocation(ctx, d, seen.location) // if this fails, the next look-up saves it
	return nil
}

func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	found, err := c.machinesNamed(ctx, instance)
	if err != nil || len(found) != 1 {
		return cmp.Or(err, backends.ErrInvalid.Errorf("the datacenter has %d virtual machines named %s; a node must have the name of exactly one", len(found), instance))
	}
	m, file := found[0], c.seen[d.Name].file
	if enabled := m.Config.Flags.DiskUuidEnabled; enabled == nil || !*enabled {
		return backends.ErrInvalid.Errorf("the virtual machine %s hides its disks' WWNs; set its disk.EnableUUID to TRUE, and power it off and on", m.Name)
	}
	if len(attachments(found, func(a attachment) bool { return file.isAt(a.path) })) > 0 {
		return clouddisk.ErrRaced
	}
	controller, unit, ok := m.freeUnit()
	if !ok {
		return backends.ErrNoSpace.Errorf("the SCSI controllers of the virtual machine %s are full; add one", m.Name)
	}
	return c.reconfigure(ctx, m, types.VirtualDeviceConfigSpecOperationAdd, &types.VirtualDisk{
		CapacityInBytes: d.Size,
		VirtualDevice: types.VirtualDevice{Key: -1, ControllerKey: controller, UnitNumber: &unit, Backing: &types.VirtualDiskFlatVer2BackingInfo{
			VirtualDeviceFileBackingInfo: types.VirtualDeviceFileBackingInfo{FileName: cmp.Or(file.uuidPath, file.path)},
			// In any other mode, reverting the machine to a snapshot would revert the volume too.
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
			if unit != controllerUnit && !taken {
				return controller, unit, true
			}
		}
	}
	return 0, 0, false
}

func (c cloud) Address(_ context.Context, d clouddisk.Disk) (finder.Address, error) {
	a, err := c.attachmentOf(d)
	if err != nil {
		return finder.Address{}, err
	}
	top, _ := a.device.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
	if top.Uuid == "" {
		return finder.Address{}, backends.ErrUnavailable.Errorf("the disk %s has no UUID, and so no WWN to be found by", d.ID)
	}
	return finder.Address{WWN: plainUUID(top.Uuid)}, nil
}

//go:build !lite

package azuredisk

import (
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
)

// dataDisks identifies the controllers of a virtual machine's data disks. The values come from the udev rules in
// Azure's azure-vm-utils.
var dataDisks = finder.LUN{
	SCSIControllers: []string{"f8b3781b-1e82-4818-a1c3-63d806ec15bb", "f8b3781c-1e82-4818-a1c3-63d806ec15bb", "f8b3781d-1e82-4818-a1c3-63d806ec15bb"},
	NVMeModel:       "MSFT NVMe Accelerator v1.0", NVMeOffset: 2,
}

func (c cloud) listMachines(ctx context.Context) (machines []*armcompute.VirtualMachine, _ error) {
	for pager := c.machines.NewListPager(c.group, nil); pager.More(); {
		page, err := pager.NextPage(ctx)
		if err != nil {
			return nil, classify(err)
		}
		machines = append(machines, page.Value...)
	}
	return machines, nil
}

// instanceName returns the instance name for a machine's resource ID. For a machine in another resource group it
// returns the whole ID, so that it cannot be mistaken for a node of the same name.
func instanceName(d *armcompute.Disk, machine string) string {
	if group := func(id string) string { return strings.ToLower(path.Dir(path.Dir(id))) }; group(machine) != group(valueOf(d.ID)) {
		return machine
	}
	return backends.InstanceOf(path.Base(machine))
}

// attachment returns the machine's entry for the disk, or nil if it has none.
func (c cloud) attachment(ctx context.Context, machine string, d clouddisk.Disk) (*armcompute.DataDisk, error) {
	found, err := c.machines.Get(ctx, c.group, machine, nil)
	for _, attached := range valueOf(valueOf(found.Properties).StorageProfile).DataDisks {
		if strings.EqualFold(valueOf(valueOf(attached.ManagedDisk).ID), *c.resourceID(d)) {
			return attached, nil
		}
	}
	return nil, err
}

// checkAttachment updates d with what only the machine's record shows: that the disk is being detached, or that the
// machine no longer exists.
func (c cloud) checkAttachment(ctx context.Context, machine string, d *clouddisk.Disk) error {
	switch attached, err := c.attachment(ctx, machine, *d); {
	case isMissing(err):
		d.AttachedTo = ""
	case err != nil:
		return classify(err)
	case valueOf(valueOf(attached).ToBeDetached) && d.State == clouddisk.Settled:
		d.State = clouddisk.Detaching
	}
	return nil
}

func (c cloud) resourceID(d clouddisk.Disk) *string {
	return new("/subscriptions/" + c.subscription + "/resourceGroups/" + c.group + "/providers/Microsoft.Compute/disks/" + d.Name)
}

// attachDetach attaches or detaches individual disks. An update of the machine would send the whole list of disks, and
// so drop one that another process had just attached.
func (c cloud) attachDetach(ctx context.Context, instance string, request armcompute.AttachDetachDataDisksRequest) error {
	poller, err := c.machines.BeginAttachDetachDataDisks(ctx, c.group, instance, request, nil)
	return finish(ctx, poller, err)
}

func cachingOf(d clouddisk.Disk) *armcompute.CachingTypes {
	const tooLargeToCache = 4096 * backends.GiB
	caching, err := parseCaching(d.Tags[cachingTag])
	if err != nil || d.Size >= tooLargeToCache {
		caching = noCaching
	}
	return new(armcompute.CachingTypes(caching))
}

// Attach lets Azure choose the LUN, so that two processes cannot choose the same one.
func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	found, err := c.disks.Get(ctx, c.group, d.Name, nil)
	if err != nil {
		return classify(err)
	}
	disk := &armcompute.DataDisksToAttach{DiskID: c.resourceID(d), Caching: cachingOf(d), DeleteOption: new(armcompute.DiskDeleteOptionTypesDetach)}
	if set := valueOf(valueOf(found.Properties).Encryption).DiskEncryptionSetID; set != nil {
		disk.DiskEncryptionSet = &armcompute.DiskEncryptionSetParameters{ID: set} // as Microsoft's own drivers do
	}
	err = c.attachDetach(ctx, instance, armcompute.AttachDetachDataDisksRequest{DataDisksToAttach: []*armcompute.DataDisksToAttach{disk}})
	if isMissing(err) {
		return backends.ErrInvalid.Errorf("the resource group %s has no virtual machine %s; a node must have its machine's name", c.group, instance)
	}
	return classify(err)
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	request := armcompute.AttachDetachDataDisksRequest{DataDisksToDetach: []*armcompute.DataDisksToDetach{{DiskID: c.resourceID(d)}}}
	if err := c.attachDetach(ctx, d.AttachedTo, request); !isMissing(err) {
		return classify(err)
	}
	return nil
}

func (c cloud) Address(ctx context.Context, d clouddisk.Disk) (finder.Address, error) {
	attached, err := c.attachment(ctx, d.AttachedTo, d)
	if err != nil {
		return finder.Address{}, classify(err)
	}
	if valueOf(attached).Lun == nil {
		return finder.Address{}, fmt.Errorf("%w: the virtual machine %s does not list the disk %s", clouddisk.ErrRaced, d.AttachedTo, d.Name)
	}
	lun := dataDisks
	lun.Number = int(*attached.Lun)
	return finder.Address{LUN: &lun}, nil
}

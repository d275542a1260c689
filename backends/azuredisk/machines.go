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

// dataDisks is where a virtual machine has them, by the udev rules of Azure's azure-vm-utils.
var dataDisks = finder.LUN{
	SCSIControllers: []string{"f8b3781b-1e82-4818-a1c3-63d806ec15bb", "f8b3781c-1e82-4818-a1c3-63d806ec15bb", "f8b3781d-1e82-4818-a1c3-63d806ec15bb"},
	NVMeModel:       "MSFT NVMe Accelerator v1.0", NVMeOffset: 2,
}

func (c cloud) listMachines(ctx context.Context) (machines []*armcompute.VirtualMachine, _ error) {
	for pager := c.machines.NewListPager(c.group, nil); pager.More(); {
		page, err := pager.NextPage(ctx)
		if err != nil {
			return nil, explain(err)
		}
		machines = append(machines, page.Value...)
	}
	return machines, nil
}

// holderOf keeps the whole id of a machine in another group, since a namesake there is not our node.
func holderOf(d *armcompute.Disk, machine string) string {
	if group := func(id string) string { return strings.ToLower(path.Dir(path.Dir(id))) }; group(machine) != group(valueOf(d.ID)) {
		return machine
	}
	return backends.InstanceOf(path.Base(machine))
}

// attachment is nil if the machine does not list the disk.
func (c cloud) attachment(ctx context.Context, machine string, d clouddisk.Disk) (*armcompute.DataDisk, error) {
	found, err := c.machines.Get(ctx, c.group, machine, nil)
	for _, attached := range valueOf(valueOf(found.Properties).StorageProfile).DataDisks {
		if strings.EqualFold(valueOf(valueOf(attached.ManagedDisk).ID), *c.resourceID(d)) {
			return attached, nil
		}
	}
	return nil, err
}

// askHolder adds what only the machine knows: that the disk is on its way out, or that there is no such machine any more.
func (c cloud) askHolder(ctx context.Context, machine string, d *clouddisk.Disk) error {
	switch attached, err := c.attachment(ctx, machine, *d); {
	case isMissing(err):
		d.Holder = ""
	case err != nil:
		return explain(err)
	case valueOf(valueOf(attached).ToBeDetached) && d.State == clouddisk.Settled:
		d.State = clouddisk.Detaching
	}
	return nil
}

func (c cloud) resourceID(d clouddisk.Disk) *string {
	return new("/subscriptions/" + c.subscription + "/resourceGroups/" + c.group + "/providers/Microsoft.Compute/disks/" + d.Name)
}

// change adds to or takes from a machine's disks. Sending the whole list, as an
// update of the machine does, would drop a disk that another process has just attached.
func (c cloud) change(ctx context.Context, instance string, request armcompute.AttachDetachDataDisksRequest) error {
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

// Attach leaves the LUN to Azure, so that two processes cannot choose the same.
func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	found, err := c.disks.Get(ctx, c.group, d.Name, nil)
	if err != nil {
		return explain(err)
	}
	disk := &armcompute.DataDisksToAttach{DiskID: c.resourceID(d), Caching: cachingOf(d), DeleteOption: new(armcompute.DiskDeleteOptionTypesDetach)}
	if set := valueOf(valueOf(found.Properties).Encryption).DiskEncryptionSetID; set != nil {
		disk.DiskEncryptionSet = &armcompute.DiskEncryptionSetParameters{ID: set} // as Microsoft's own drivers do
	}
	err = c.change(ctx, instance, armcompute.AttachDetachDataDisksRequest{DataDisksToAttach: []*armcompute.DataDisksToAttach{disk}})
	if isMissing(err) {
		return backends.ErrInvalid.Errorf("the resource group %s has no virtual machine %s; a node must have its machine's name", c.group, instance)
	}
	return explain(err)
}

func (c cloud) Detach(ctx context.Context, d clouddisk.Disk) error {
	request := armcompute.AttachDetachDataDisksRequest{DataDisksToDetach: []*armcompute.DataDisksToDetach{{DiskID: c.resourceID(d)}}}
	if err := c.change(ctx, d.Holder, request); !isMissing(err) {
		return explain(err)
	}
	return nil
}

func (c cloud) Address(ctx context.Context, d clouddisk.Disk) (finder.Address, error) {
	attached, err := c.attachment(ctx, d.Holder, d)
	if err != nil {
		return finder.Address{}, explain(err)
	}
	if valueOf(attached).Lun == nil {
		return finder.Address{}, fmt.Errorf("%w: the virtual machine %s does not list the disk %s", clouddisk.ErrRaced, d.Holder, d.Name)
	}
	lun := dataDisks
	lun.Number = int(*attached.Lun)
	return finder.Address{LUN: &lun}, nil
}

//go:build !lite

package azuredisk

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/arm"
	azurecloud "github.com/Azure/azure-sdk-for-go/sdk/azcore/cloud"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/remote"
)

const serviceName = "Azure"

// dataDisks is where a virtual machine has them, by the udev rules of Azure's azure-vm-utils.
var dataDisks = finder.LUN{SCSIControllers: []string{"f8b3781b-1e82-4818-a1c3-63d806ec15bb"}, NVMeModel: "MSFT NVMe Accelerator v1.0", NVMeOffset: 2}

// cloud knows a disk by its name in the pool's resource group.
type cloud struct {
	disks               *armcompute.DisksClient
	machines            *armcompute.VirtualMachinesClient
	subscription, group string
}

var _ clouddisk.Editor = cloud{}

func connect(_ context.Context, c clouddisk.Config) (clouddisk.Cloud, error) {
	transport, err := remote.Transport(c.Store, nil)
	if err != nil {
		return nil, err
	}
	endpoint := c.Settings["endpoint"]
	options := azcore.ClientOptions{Transport: &http.Client{Transport: transport}, Cloud: azurecloud.Configuration{
		ActiveDirectoryAuthorityHost: c.Settings["authority"],
		Services:                     map[azurecloud.ServiceName]azurecloud.ServiceConfiguration{azurecloud.ResourceManager: {Endpoint: endpoint, Audience: endpoint}},
	}}
	identity, err := credential(c, options)
	if err != nil {
		return nil, err
	}
	// Not through the SDK's factory, which would link every one of its clients.
	armOptions := &arm.ClientOptions{ClientOptions: options, DisableRPRegistration: true}
	result := cloud{subscription: c.Settings["subscription"], group: c.Settings["resourceGroup"]}
	if result.disks, err = armcompute.NewDisksClient(result.subscription, identity, armOptions); err == nil {
		result.machines, err = armcompute.NewVirtualMachinesClient(result.subscription, identity, armOptions)
	}
	return result, err
}

func credential(c clouddisk.Config, options azcore.ClientOptions) (azcore.TokenCredential, error) {
	text, err := c.ReadSetting("credentialsFile")
	if err != nil {
		return nil, err
	}
	var file struct{ TenantID, AADClientID, AADClientSecret, UserAssignedIdentityID string }
	if text != nil && json.Unmarshal(text, &file) != nil {
		return nil, backends.ErrDenied.Errorf("the pool's credentialsFile is not an azure.json")
	}
	// "msi" is what the azure.json of a machine with a managed identity has for a secret.
	if file.AADClientSecret != "" && file.AADClientSecret != "msi" {
		return azidentity.NewClientSecretCredential(file.TenantID, file.AADClientID, file.AADClientSecret,
			&azidentity.ClientSecretCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
	}
	managed := &azidentity.ManagedIdentityCredentialOptions{}
	if file.UserAssignedIdentityID != "" {
		managed.ID = azidentity.ClientID(file.UserAssignedIdentityID)
	}
	return azidentity.NewManagedIdentityCredential(managed)
}

func (cloud) Close(context.Context) {}

func explain(err error) error {
	if err == nil {
		return nil
	}
	if failed, ok := errors.AsType[*azidentity.AuthenticationFailedError](err); ok && failed.RawResponse != nil && failed.RawResponse.StatusCode < http.StatusInternalServerError {
		return remote.Explain(serviceName, http.StatusUnauthorized, err)
	}
	response, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok {
		return remote.Explain(serviceName, 0, err)
	}
	var body struct{ Error struct{ Message string } }
	if payload, err := runtime.Payload(response.RawResponse); err == nil {
		_ = json.Unmarshal(payload, &body) // the code alone will do
	}
	err = fmt.Errorf("%s: %s", response.ErrorCode, body.Error.Message)
	switch response.ErrorCode {
	case "OperationPreempted", "ConflictingUserInput", "AnotherOperationInProgress", "AttachDiskWhileBeingDetached":
		return fmt.Errorf("%w: %w", clouddisk.ErrRaced, err)
	case "QuotaExceeded", "OperationNotAllowed":
		if strings.Contains(strings.ToLower(err.Error()), "quota") {
			return backends.ErrNoSpace.Errorf("%s: %w", serviceName, err)
		}
	}
	return remote.Explain(serviceName, response.StatusCode, err)
}

// isMissing is false for a missing resource group, which is more likely a mistake in the pool.
func isMissing(err error) bool {
	response, ok := errors.AsType[*azcore.ResponseError](err)
	return ok && (response.ErrorCode == "ResourceNotFound" || response.ErrorCode == "NotFound")
}

func finish[Result any](ctx context.Context, poller *runtime.Poller[Result], err error) error {
	if err == nil {
		_, err = poller.PollUntilDone(ctx, &runtime.PollUntilDoneOptions{Frequency: time.Second})
	}
	return err
}

func valueOf[Value any](pointer *Value) (value Value) {
	if pointer != nil {
		value = *pointer
	}
	return value
}

func diskOf(d *armcompute.Disk) clouddisk.Disk {
	properties := valueOf(d.Properties)
	disk := clouddisk.Disk{
		ID: valueOf(d.Name), Name: valueOf(d.Name), Region: valueOf(d.Location), Tags: map[string]string{},
		Size: cmp.Or(valueOf(properties.DiskSizeBytes), int64(valueOf(properties.DiskSizeGB))*backends.GiB),
	}
	for key, value := range d.Tags {
		disk.Tags[key] = valueOf(value)
	}
	if len(d.Zones) == 1 {
		disk.Zone = disk.Region + "-" + valueOf(d.Zones[0]) // as nodes are labelled
	}
	if machine := valueOf(d.ManagedBy); machine != "" {
		disk.Holder = backends.InstanceOf(path.Base(machine))
		// A namesake in another group is not our node.
		if group := func(id string) string { return strings.ToLower(path.Dir(path.Dir(id))) }; group(machine) != group(valueOf(d.ID)) {
			disk.Holder = machine
		}
	}
	switch valueOf(properties.ProvisioningState) {
	case "Succeeded":
	case "Failed", "Canceled":
		disk.State = clouddisk.Broken
	default:
		disk.State = clouddisk.Changing
	}
	return disk
}

func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	found, err := c.disks.Get(ctx, c.group, name, nil)
	if isMissing(err) {
		return clouddisk.Disk{}, backends.ErrNotFound.Errorf("the resource group %s has no disk %s", c.group, name)
	}
	return diskOf(&found.Disk), explain(err)
}

func (c cloud) Existing(ctx context.Context, reference string) (clouddisk.Disk, error) {
	if _, err := resourceName(reference); err != nil {
		return clouddisk.Disk{}, backends.ErrInvalid.Errorf("existing is the name of a disk in the resource group %s: %w", c.group, err)
	}
	return c.Find(ctx, reference)
}

func (c cloud) List(ctx context.Context) (disks []clouddisk.Disk, _ error) {
	for pager := c.disks.NewListByResourceGroupPager(c.group, nil); pager.More(); {
		page, err := pager.NextPage(ctx)
		if err != nil {
			return nil, explain(err)
		}
		for _, d := range page.Value {
			disks = append(disks, diskOf(d))
		}
	}
	return disks, nil
}

func pointers(tags map[string]string) map[string]*string {
	result := map[string]*string{}
	for key, value := range tags {
		result[key] = &value
	}
	return result
}

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	sku := cmp.Or(s.Options["skuName"], s.Options["storageAccountType"], defaultSKU)
	// A node in no zone is labelled with a bare number, its fault domain.
	region, zone, zoned := strings.Cut(s.Zone, "-")
	location := strings.ToLower(s.Options["location"])
	switch {
	case zoned && location != "" && location != region:
		return backends.ErrInvalid.Errorf("the pod's node is in %s, but the class's location is %s; remove that", region, location)
	case zoned:
		location = region
	case location == "":
		page, err := c.machines.NewListPager(c.group, nil).NextPage(ctx)
		if err != nil || len(page.Value) == 0 {
			return cmp.Or(explain(err), backends.ErrInvalid.Errorf("the resource group %s has no virtual machines to take a region from; give the parameter location", c.group))
		}
		location = valueOf(page.Value[0].Location)
	}
	disk := armcompute.Disk{
		Location: &location, Tags: pointers(tags), SKU: &armcompute.DiskSKU{Name: new(armcompute.DiskStorageAccountTypes(sku))},
		Properties: &armcompute.DiskProperties{
			DiskSizeGB:   new(int32(s.Size / backends.GiB)),
			CreationData: &armcompute.CreationData{CreateOption: new(armcompute.DiskCreateOptionEmpty)},
		},
	}
	if zoned && !strings.HasSuffix(sku, "_ZRS") {
		disk.Zones = []*string{&zone}
	}
	poller, err := c.disks.BeginCreateOrUpdate(ctx, c.group, s.Key, disk, nil)
	return explain(finish(ctx, poller, err))
}

func (c cloud) update(ctx context.Context, d clouddisk.Disk, update armcompute.DiskUpdate) error {
	poller, err := c.disks.BeginUpdate(ctx, c.group, d.Name, update, nil)
	return explain(finish(ctx, poller, err))
}

func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	return c.update(ctx, d, armcompute.DiskUpdate{Tags: pointers(tags)})
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	return c.update(ctx, d, armcompute.DiskUpdate{Properties: &armcompute.DiskUpdateProperties{DiskSizeGB: new(int32(size / backends.GiB))}})
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	poller, err := c.disks.BeginDelete(ctx, c.group, d.Name, nil)
	return explain(finish(ctx, poller, err))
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

// Attach leaves the LUN to Azure, so that two processes cannot choose the same.
func (c cloud) Attach(ctx context.Context, d clouddisk.Disk, instance string) error {
	disk := &armcompute.DataDisksToAttach{DiskID: c.resourceID(d), Caching: new(armcompute.CachingTypesNone), DeleteOption: new(armcompute.DiskDeleteOptionTypesDetach)}
	err := c.change(ctx, instance, armcompute.AttachDetachDataDisksRequest{DataDisksToAttach: []*armcompute.DataDisksToAttach{disk}})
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
	machine, err := c.machines.Get(ctx, c.group, d.Holder, nil)
	if err != nil {
		return finder.Address{}, explain(err)
	}
	for _, attached := range valueOf(valueOf(machine.Properties).StorageProfile).DataDisks {
		if attached.Lun != nil && strings.EqualFold(valueOf(valueOf(attached.ManagedDisk).ID), *c.resourceID(d)) {
			lun := dataDisks
			lun.Number = int(*attached.Lun)
			return finder.Address{LUN: &lun}, nil
		}
	}
	return finder.Address{}, backends.ErrUnavailable.Errorf("the virtual machine %s does not list the disk %s; try again", d.Holder, d.Name)
}

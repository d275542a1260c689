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
	"stowage/backends/internal/remote"
)

const serviceName = "Azure"

// cloud implements clouddisk.Cloud. A disk's ID is its name in the pool's resource group.
type cloud struct {
	disks               *armcompute.DisksClient
	machines            *armcompute.VirtualMachinesClient
	subscription, group string
}

// The one optional interface that the cloud implements.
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
	// Create the two clients directly. The SDK's ClientFactory would link every one of its clients into the binary.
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
	// On a machine with a managed identity, azure.json has the placeholder "msi" as its secret.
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

// classify maps an error from the SDK to one of the backends errors, or to clouddisk.ErrRaced.
func classify(err error) error {
	if err == nil {
		return nil
	}
	if failed, ok := errors.AsType[*azidentity.AuthenticationFailedError](err); ok && failed.RawResponse != nil && failed.RawResponse.StatusCode < http.StatusInternalServerError {
		return remote.Classify(serviceName, http.StatusUnauthorized, err)
	}
	response, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok {
		return remote.Classify(serviceName, 0, err)
	}
	var body struct{ Error struct{ Message string } }
	if payload, err := runtime.Payload(response.RawResponse); err == nil {
		_ = json.Unmarshal(payload, &body) // without a message, the error code is enough
	}
	err = fmt.Errorf("%s: %s", response.ErrorCode, body.Error.Message)
	switch response.ErrorCode {
	case "OperationPreempted", "ConflictingUserInput", "AnotherOperationInProgress", "AttachDiskWhileBeingDetached":
		return fmt.Errorf("%w: %w", clouddisk.ErrRaced, err)
	case "InvalidResizeForLargeDisks", "ChangeDiskSizeWhileAttachedForSkuNotAllowed":
		return backends.ErrInUse.Errorf("%s grows this disk so far only while it is detached; stop its pod, run the driver's expandvolume on a node, and start the pod again: %w", serviceName, err)
	case "QuotaExceeded", "OperationNotAllowed":
		if strings.Contains(strings.ToLower(err.Error()), "quota") {
			return backends.ErrNoSpace.Errorf("%s: %w", serviceName, err)
		}
	}
	return remote.Classify(serviceName, response.StatusCode, err)
}

// isMissing reports whether the disk or machine does not exist. It is false for a missing resource group, which is more
// likely a mistake in the pool's settings.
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
		disk.Zone = disk.Region + "-" + valueOf(d.Zones[0]) // the form of a node's zone label
	}
	for _, machine := range append([]*string{d.ManagedBy}, d.ManagedByExtended...) {
		switch instance := instanceName(d, valueOf(machine)); {
		case instance == "", instance == disk.AttachedTo:
		case disk.AttachedTo == "":
			disk.AttachedTo = instance
		default:
			disk.AlsoAttachedTo = append(disk.AlsoAttachedTo, instance)
		}
	}
	switch disk.Status = valueOf(properties.ProvisioningState); disk.Status {
	case "Succeeded":
		disk.Status = string(valueOf(properties.DiskState))
		disk.State, disk.Remedy = stateOf(valueOf(properties.DiskState), disk.AttachedTo != "")
	case "Failed", "Canceled":
		disk.State = clouddisk.Broken
	default: // Resource Manager defines any other value as an operation in progress
		disk.State = clouddisk.Changing
	}
	return disk
}

func stateOf(state armcompute.DiskState, isAttached bool) (_ clouddisk.State, remedy string) {
	switch state {
	case armcompute.DiskStateUnattached:
		return clouddisk.Settled, ""
	case armcompute.DiskStateAttached, armcompute.DiskStateReserved, armcompute.DiskStateFrozen:
		if !isAttached {
			return clouddisk.Changing, ""
		}
		return clouddisk.Settled, ""
	case armcompute.DiskStateActiveSAS, armcompute.DiskStateActiveSASFrozen:
		return clouddisk.Blocked, "it is being exported or backed up: wait for that, or end it with `az disk revoke-access`"
	case armcompute.DiskStateReadyToUpload, armcompute.DiskStateActiveUpload:
		return clouddisk.Blocked, "finish its upload, and then run `az disk revoke-access`"
	default:
		return clouddisk.Unknown, ""
	}
}

func (c cloud) Find(ctx context.Context, name string) (clouddisk.Disk, error) {
	found, err := c.disks.Get(ctx, c.group, name, nil)
	if isMissing(err) {
		return clouddisk.Disk{}, backends.ErrNotFound.Errorf("the resource group %s has no disk %s", c.group, name)
	}
	if err != nil {
		return clouddisk.Disk{}, classify(err)
	}
	d := diskOf(&found.Disk)
	if machine := path.Base(valueOf(found.ManagedBy)); d.AttachedTo != "" && d.AttachedTo == backends.InstanceOf(machine) && len(d.AlsoAttachedTo) == 0 {
		err = c.checkAttachment(ctx, machine, &d)
	}
	return d, err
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
			return nil, classify(err)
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

func (c cloud) update(ctx context.Context, d clouddisk.Disk, update armcompute.DiskUpdate) error {
	poller, err := c.disks.BeginUpdate(ctx, c.group, d.Name, update, nil)
	return classify(finish(ctx, poller, err))
}

func (c cloud) SetTags(ctx context.Context, d clouddisk.Disk, tags map[string]string) error {
	return c.update(ctx, d, armcompute.DiskUpdate{Tags: pointers(tags)})
}

func (c cloud) Resize(ctx context.Context, d clouddisk.Disk, size int64) error {
	return c.update(ctx, d, armcompute.DiskUpdate{Properties: &armcompute.DiskUpdateProperties{DiskSizeGB: new(int32(size / backends.GiB))}})
}

func (c cloud) Delete(ctx context.Context, d clouddisk.Disk) error {
	poller, err := c.disks.BeginDelete(ctx, c.group, d.Name, nil)
	return classify(finish(ctx, poller, err))
}

//go:build !lite

package azuredisk

import (
	"cmp"
	"context"
	"maps"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// cachingTag stores the class's cachingMode on the disk. Azure sets caching for each attachment, and by then the class
// is no longer known.
const cachingTag = clouddisk.TagPrefix + "caching"

func (c cloud) Create(ctx context.Context, s backends.Spec, tags map[string]string) error {
	disk, err := newDisk(s, tags)
	if err != nil {
		return err
	}
	location, zone, err := c.place(ctx, s, strings.HasSuffix(string(*disk.SKU.Name), "_ZRS"))
	if err != nil {
		return err
	}
	if disk.Location = &location; zone != "" {
		disk.Zones = []*string{&zone}
	}
	poller, err := c.disks.BeginCreateOrUpdate(ctx, c.group, s.Key, disk, nil)
	return classify(finish(ctx, poller, err))
}

// newDisk returns the request for a new disk, except for its location and zone.
func newDisk(s backends.Spec, labels map[string]string) (disk armcompute.Disk, err error) {
	options := s.Options
	sku, caching := cmp.Or(options["skuName"], options["storageAccountType"], defaultSKU), cmp.Or(options["cachingMode"], noCaching)
	iops, mbps := optionalInt(options["diskIOPSReadWrite"]), optionalInt(options["diskMBpsReadWrite"])
	switch isTunable := sku == "UltraSSD_LRS" || sku == "PremiumV2_LRS"; {
	case sku != cmp.Or(options["storageAccountType"], sku):
		return disk, backends.ErrInvalid.Errorf("skuName and storageAccountType disagree; remove one")
	case !isTunable && (iops != nil || mbps != nil):
		return disk, backends.ErrInvalid.Errorf("the speed of a %s disk follows from its size; remove diskIOPSReadWrite and diskMBpsReadWrite, or use the skuName UltraSSD_LRS or PremiumV2_LRS", sku)
	case isTunable && caching != noCaching:
		return disk, backends.ErrInvalid.Errorf("a %s disk cannot be cached; remove cachingMode", sku)
	}
	tags, err := parseTags(options["tags"])
	if err != nil {
		return disk, err
	}
	if maps.Copy(tags, labels); caching != noCaching {
		tags[cachingTag] = caching
	}
	disk = armcompute.Disk{
		Tags: pointers(tags), SKU: &armcompute.DiskSKU{Name: new(armcompute.DiskStorageAccountTypes(sku))},
		Properties: &armcompute.DiskProperties{
			DiskSizeGB: new(int32(s.Size / backends.GiB)), DiskIOPSReadWrite: iops, DiskMBpsReadWrite: mbps,
			CreationData: &armcompute.CreationData{CreateOption: new(armcompute.DiskCreateOptionEmpty)},
		},
	}
	if set := options["diskEncryptionSetID"]; set != "" {
		disk.Properties.Encryption = &armcompute.Encryption{DiskEncryptionSetID: &set, Type: new(armcompute.EncryptionTypeEncryptionAtRestWithCustomerKey)}
	}
	return disk, nil
}

// optionalInt parses an integer option, and returns nil if it was not given.
func optionalInt(text string) *int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return nil
	}
	return &n
}

// place returns a new disk's region and, for a zonal disk, its zone's number. Nodes and classes name a zone as
// REGION-NUMBER. A node in no zone is labelled with a bare number, which is its fault domain.
func (c cloud) place(ctx context.Context, s backends.Spec, isRedundant bool) (location, zone string, err error) {
	location = strings.ToLower(s.Options["location"])
	classHasZones, zoned := s.Options["zone"]+s.Options["zones"] != "", s.Options["zoned"]
	if zoned == "false" && (classHasZones || strings.Contains(s.Zone, "-") && !isRedundant) {
		return "", "", backends.ErrInvalid.Errorf("zoned is false, but the class or the pod's node is in a zone, where such a disk cannot be attached; remove zoned")
	}
	chosen, err := clouddisk.ChooseZone(s, func() ([]string, error) {
		if zoned == "false" {
			return nil, nil
		}
		return c.zonesWithMachines(ctx, location, zoned == "true")
	})
	switch region, number, inZone := strings.Cut(chosen, "-"); {
	case err != nil:
		return "", "", err
	case !inZone && classHasZones:
		return "", "", backends.ErrInvalid.Errorf("%s is not a zone; name it as nodes are labelled, such as westeurope-1", backends.Quote(chosen))
	case inZone && location != "" && location != region:
		return "", "", backends.ErrInvalid.Errorf("the disk's zone is in %s, but the class's location is %s; remove that", region, location)
	case inZone && isRedundant:
		return region, "", nil
	case inZone:
		return region, number, nil
	case location != "":
		return location, "", nil
	}
	machines, err := c.listMachines(ctx)
	if err != nil || len(machines) == 0 {
		return "", "", cmp.Or(err, backends.ErrInvalid.Errorf("the resource group %s has no virtual machines to take a region from; give the parameter location", c.group))
	}
	return valueOf(machines[0].Location), "", nil
}

// zonesWithMachines returns the zones of the group's machines. If any machine is in no zone it returns none, so that
// the disk is not zonal, unless the class requires a zone.
func (c cloud) zonesWithMachines(ctx context.Context, location string, requireZone bool) (zones []string, _ error) {
	machines, err := c.listMachines(ctx)
	for _, m := range machines {
		switch region := valueOf(m.Location); {
		case location != "" && region != location:
		case len(m.Zones) > 0:
			zones = append(zones, region+"-"+valueOf(m.Zones[0]))
		case !requireZone:
			return nil, nil
		}
	}
	return zones, err
}

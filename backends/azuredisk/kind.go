// Package azuredisk is the backend for Azure managed disks. It is built on package clouddisk.
package azuredisk

import (
	"fmt"
	"math"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

const (
	defaultSKU = "Standard_LRS"
	noCaching  = "None"
	unmanaged  = "that asks for an unmanaged disk, which Azure has retired; remove it, and choose with skuName"
)

var (
	resourceName = backends.Word("-_.()")
	parseSKU     = spelledAs(defaultSKU, "StandardSSD_LRS", "StandardSSD_ZRS", "Premium_LRS", "Premium_ZRS", "PremiumV2_LRS", "UltraSSD_LRS")
	parseCaching = spelledAs(noCaching, "ReadOnly", "ReadWrite")
	parseRate    = backends.Between(1, math.MaxInt32)
)

// Kind describes the backend.
func Kind() backends.Kind {
	return clouddisk.Service{
		Name: "azuredisk", Summary: "An Azure managed disk",
		Zoned: true, Unit: backends.GiB, Connect: connect,
		Options: backends.Options{
			{Name: "subscription", Scope: backends.PoolScope, Locates: true, Required: true, Parse: resourceName, Help: "The subscription's id"},
			{Name: "resourceGroup", Scope: backends.PoolScope, Locates: true, Required: true, Parse: resourceName, Help: "The group of the disks and of the nodes"},
			{Name: "credentialsFile", Scope: backends.PoolScope, Help: "An azure.json with tenantId, aadClientId and aadClientSecret. Without a secret, the machine's managed identity is used"},
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Default: "https://management.azure.com", Parse: remote.ParseURL, Help: "The Resource Manager"},
			{Name: "authority", Scope: backends.PoolScope, Default: "https://login.microsoftonline.com", Parse: remote.ParseURL, Help: "Where to sign in"},
			{Name: "skuName", Scope: backends.ClassScope, Default: defaultSKU, Parse: parseSKU, Help: "The kind of disk, such as Premium_LRS"},
			{Name: "storageAccountType", Scope: backends.ClassScope, Parse: parseSKU, Help: "Another name for skuName"},
			{Name: "location", Scope: backends.ClassScope, Parse: backends.Word(""), Help: "The region. By default, that of the group's virtual machines"},
			clouddisk.ZoneOption,
			clouddisk.ZonesOption,
			{Name: "zoned", Scope: backends.ClassScope, Parse: backends.ParseBool, Help: "Whether the disk is in a zone. By default, it is if the machines are"},
			{Name: "cachingMode", Scope: backends.ClassScope, Default: noCaching, Parse: parseCaching, Help: "The host's cache: None, ReadOnly or ReadWrite"},
			{Name: "diskIOPSReadWrite", Scope: backends.ClassScope, Parse: parseRate, Help: "For UltraSSD_LRS and PremiumV2_LRS: operations a second"},
			{Name: "diskMBpsReadWrite", Scope: backends.ClassScope, Parse: parseRate, Help: "For those: megabytes a second"},
			{Name: "diskEncryptionSetID", Scope: backends.ClassScope, Parse: parseEncryptionSet, Help: "The resource id of the disk encryption set with your own key"},
			{Name: "tags", Scope: backends.ClassScope, Parse: checkTags, Help: "The disk's tags, as NAME=VALUE, separated by commas"},
			backends.InTree("resourceGroup", "Accepted if it agrees with the setting resourceGroup", sameGroup),
			backends.Refused("kind", unmanaged, "managed"),
			backends.Refused("storageAccount", unmanaged),
			backends.Refused("maxShares", "ext4 and xfs cannot be shared between machines; use a pool with a shared filesystem, or the CSI driver disk.csi.azure.com", "1"),
			backends.Refused("writeAcceleratorEnabled", "only M-series machines could attach the disk; for fast writes, use the skuName PremiumV2_LRS or UltraSSD_LRS", "false"),
		},
	}.Kind()
}

// spelledAs is like backends.OneOf, but returns the value in the mixed case that Azure requires.
func spelledAs(values ...string) func(string) (string, error) {
	return func(text string) (string, error) {
		for _, value := range values {
			if strings.EqualFold(text, value) {
				return value, nil
			}
		}
		return "", fmt.Errorf("%s is not one of %s", backends.Quote(text), strings.Join(values, ", "))
	}
}

// sameGroup checks a class's resourceGroup against the pool's. It ignores case, as Azure does.
func sameGroup(group string, settings backends.Values) error {
	if strings.EqualFold(group, settings["resourceGroup"]) {
		return nil
	}
	return backends.Disagrees(group, "resourceGroup", settings)
}

func parseEncryptionSet(text string) (string, error) {
	if !strings.HasPrefix(strings.ToLower(text), "/subscriptions/") {
		return "", fmt.Errorf("%s is not a resource id; give all of it, from /subscriptions/ on", backends.Quote(text))
	}
	return text, nil
}

func checkTags(text string) (string, error) {
	_, err := parseTags(text)
	return text, err
}

// parseTags parses the option tags. It replaces slashes, which Azure refuses in a tag's name, with hyphens, as the
// in-tree plugin did.
func parseTags(text string) (map[string]string, error) {
	tags := map[string]string{}
	for tag := range strings.FieldsFuncSeq(strings.ReplaceAll(text, "/", "-"), func(r rune) bool { return r == ',' }) {
		name, value, isPair := strings.Cut(tag, "=")
		switch name = strings.TrimSpace(name); {
		case !isPair || name == "":
			return nil, fmt.Errorf("%s is not NAME=VALUE", backends.Quote(tag))
		case strings.HasPrefix(strings.ToLower(name), clouddisk.TagPrefix):
			return nil, fmt.Errorf("tags that start with %s are Stowage's own; give %s another name", clouddisk.TagPrefix, backends.Quote(name))
		}
		tags[name] = strings.TrimSpace(value)
	}
	return tags, nil
}

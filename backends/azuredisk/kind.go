// Package azuredisk serves Azure's managed disks.
package azuredisk

import (
	"errors"
	"fmt"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

const defaultSKU = "Standard_LRS"

var resourceName = backends.Word("-_.()")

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
			{Name: "kind", Scope: backends.ClassScope, Default: "managed", Parse: backends.OneOf("managed"), Help: "Accepted for old StorageClasses"},
			{Name: "storageAccount", Scope: backends.ClassScope, Parse: refuseUnmanaged, Help: "Refused: it asks for an unmanaged disk"},
		},
	}.Kind()
}

func parseSKU(text string) (string, error) {
	skus := []string{defaultSKU, "StandardSSD_LRS", "StandardSSD_ZRS", "Premium_LRS", "Premium_ZRS", "PremiumV2_LRS", "UltraSSD_LRS"}
	for _, sku := range skus {
		if strings.EqualFold(text, sku) {
			return sku, nil
		}
	}
	return "", fmt.Errorf("%s is not one of %s", backends.Quote(text), strings.Join(skus, ", "))
}

func refuseUnmanaged(string) (string, error) {
	return "", errors.New("that asks for an unmanaged disk, which Azure has retired; remove it, and choose with skuName")
}

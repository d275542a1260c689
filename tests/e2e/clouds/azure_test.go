//go:build e2e

package clouds

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

// newAzure has one machine, node1, in the zone.
func newAzure(t *testing.T, zone string) (*clouds.Azure, site) {
	t.Parallel()
	a := clouds.NewAzure(t, clouds.NewMachines(t, map[string]string{"node1": zone}))
	return a, site{t, a.Cloud}
}

func TestZonesInAzure(t *testing.T) {
	t.Parallel()
	d := site{t, clouds.NewAzure(t, clouds.NewMachines(t, map[string]string{"a": "1", "b": "2", "c": "3"})).Cloud}.on("control", "")
	require.Equal(t, "westeurope westeurope-2", topology(d, "zonal", "skuName", "premium_lrs", selected, "westeurope-2"))
	require.Equal(t, "westeurope ", topology(d, "redundant", "skuName", "Premium_ZRS", selected, "westeurope-2"))
	require.Equal(t, "westeurope ", topology(d, "no-zone", "location", "WestEurope", selected, "0"))
	zones := map[string]bool{}
	for n := range 3 {
		zones[topology(d, fmt.Sprint("data", n), "kubernetes.io/claim", fmt.Sprint("shop/data-db-", n))] = true
	}
	require.Len(t, zones, 3, "with no node selected, claims are spread over the machines' zones")
}

func TestAzureGivesADiskNoZoneWhereTheMachinesHaveNone(t *testing.T) {
	_, s := newAzure(t, clouds.NoZone)
	s.on("node1", "attach: node").Seed()
}

// The parameters are those of Provision in pkg/volume/azuredd of Kubernetes 1.24.
func TestAzureTakesAnInTreeClass(t *testing.T) {
	a, s := newAzure(t, "1")
	control := s.on("control", "")
	const encryptionSet = "/subscriptions/sub/resourceGroups/keys/providers/Microsoft.Compute/diskEncryptionSets/shop"
	gives := func(parameters harness.Options, check func(harness.Volume, clouds.AzureDisk)) harness.Class {
		return harness.Class{Parameters: parameters, Check: func(v harness.Volume) { check(v, a.Inspect(v.Key)) }}
	}
	control.RequireClasses("1Gi",
		[]string{
			"skuName", "storageAccountType", "location", "storageAccount", "kind", "cachingMode", "fsType", "resourceGroup", "zone", "zones", "zoned",
			"diskIOPSReadWrite", "diskMBpsReadWrite", "diskEncryptionSetID", "tags", "writeAcceleratorEnabled", "maxShares",
		},
		gives(harness.Options{"storageaccounttype": "Premium_LRS", "kind": "Managed", "cachingmode": "ReadOnly", "fstype": "xfs"}, func(v harness.Volume, d clouds.AzureDisk) {
			require.Equal(t, []string{"Premium_LRS", "xfs"}, []string{d.SKU.Name, v.FSType})
			control.OK("attach", named(v.Name), "node1")
			require.Equal(t, "ReadOnly", a.Inspect(v.Key).Caching)
			control.OK("detach", v.Name, "node1")
		}),
		gives(harness.Options{"skuname": "UltraSSD_LRS", "DiskIOPSReadWrite": "2000", "DiskMBpsReadWrite": "320", "cachingmode": "None", "zone": "westeurope-3", "zoned": "true"},
			func(_ harness.Volume, d clouds.AzureDisk) {
				require.Equal(t, []int64{2000, 320}, []int64{d.Properties.IOPS, d.Properties.MBps})
				require.Equal(t, []string{"3"}, d.Zones)
			}),
		gives(harness.Options{"diskEncryptionSetID": encryptionSet, "tags": "team=shop, cost/centre = 7", "location": "westeurope"},
			func(v harness.Volume, d clouds.AzureDisk) {
				require.Equal(t, []string{encryptionSet, "EncryptionAtRestWithCustomerKey"}, []string{d.Properties.Encryption.Set, d.Properties.Encryption.Type})
				require.Subset(t, d.Tags, map[string]string{"team": "shop", "cost-centre": "7"})
				control.OK("attach", named(v.Name), "node1")
				control.OK("detach", v.Name, "node1")
			}),
		gives(harness.Options{"zones": "westeurope-2"}, func(_ harness.Volume, d clouds.AzureDisk) { require.Equal(t, []string{"2"}, d.Zones) }),
		gives(harness.Options{"zoned": "false", "resourceGroup": "NODES", "maxShares": "1", "writeAcceleratorEnabled": "false"},
			func(_ harness.Volume, d clouds.AzureDisk) { require.Empty(t, d.Zones) }),
		harness.Class{Parameters: harness.Options{"storageAccount": "mine"}, Refusal: "skuName"},
		harness.Class{Parameters: harness.Options{"kind": "Shared"}, Refusal: "skuName"},
		harness.Class{Parameters: harness.Options{"resourceGroup": "other"}, Refusal: "a pool with that setting"},
		harness.Class{Parameters: harness.Options{"maxShares": "2"}, Refusal: "disk.csi.azure.com"},
		harness.Class{Parameters: harness.Options{"writeAcceleratorEnabled": "true"}, Refusal: "PremiumV2_LRS"},
		harness.Class{Parameters: harness.Options{"diskIOPSReadWrite": "2000"}, Refusal: "UltraSSD_LRS"},
		harness.Class{Parameters: harness.Options{"skuName": "UltraSSD_LRS", "cachingMode": "ReadOnly"}, Refusal: "remove cachingMode"},
		harness.Class{Parameters: harness.Options{"skuName": "Premium_LRS", "storageAccountType": "Standard_LRS"}, Refusal: "remove one"},
		harness.Class{Parameters: harness.Options{"zoned": "false", "zone": "westeurope-1"}, Refusal: "remove zoned"},
		harness.Class{Parameters: harness.Options{"zoned": "false", selected: "westeurope-1"}, Refusal: "remove zoned"},
		harness.Class{Parameters: harness.Options{"zone": "1"}, Refusal: "such as westeurope-1"},
		harness.Class{Parameters: harness.Options{"tags": "stowage-0=x"}, Refusal: "another name"},
		harness.Class{Parameters: harness.Options{"tags": "team"}, Refusal: "NAME=VALUE"},
		harness.Class{Parameters: harness.Options{"diskEncryptionSetID": "shop"}, Refusal: "/subscriptions/"},
	)
}

// A LUN says nothing of which disk is there, so the filesystem must.
func TestAnotherVolumesDeviceAtTheSameLUNIsNotUsed(t *testing.T) {
	t.Parallel()
	s := site{t, clouds.NewAzure(t, clouds.NewMachines(t, map[string]string{"node1": "1"})).Cloud}
	d := s.on("node1", "")
	var links []string
	for _, name := range []string{"a", "b"} {
		d.Unmount(d.Mount("m", named(name, "size", "1Gi")))
	}
	for _, name := range []string{"a", "b"} {
		links = append(links, filepath.Join(s.Sysfs("node1"), "class/block", filepath.Base(d.OK("attach", named(name), "node1").Device), "device"))
	}
	harness.Run(t, "sh", "-ec", `mv "$0" "$0.old"; mv "$1" "$0"; mv "$0.old" "$1"`, links[0], links[1])
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("a")), "holds the filesystem")
	for _, name := range []string{"a", "b"} {
		d.OK("detach", name, "node1")
	}
}

// An existing disk has no UUID to prove itself by, so the device of the last disk at its LUN must be gone.
func TestAzureDropsADeviceBeforeItsLUNIsUsedAgain(t *testing.T) {
	for name, useFirstDisk := range map[string]func(d, control harness.Driver){
		"the node detaches": func(d, _ harness.Driver) { d.Seed() },
		"a controller detaches": func(d, control harness.Driver) {
			control.OK("attach", named("data"), "node1")
			d.Seed()
			control.OK("detach", "data", "node1")
		},
		"somebody detaches it while it is mounted": func(d, control harness.Driver) {
			d.Write(d.Mount("m", named("data")), "precious")
			control.OK("detach", "data", "node1")
			d.Unmount(d.Path("m"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			_, s := newAzure(t, "1")
			s.Linger()
			d, control := s.on("node1", ""), s.on("control", "")
			control.OK("provision", named("data", "size", "1Gi"))
			useFirstDisk(d, control)
			require.Equal(t, "old", d.Read(d.Mount("m", s.existingWithFile(d, "second"))))
			d.Unmount(d.Path("m"))
		})
	}
}

func TestAzureFindsADiskOnEachControllerForDataDisks(t *testing.T) {
	a, s := newAzure(t, "1")
	d, control := s.on("node1", ""), s.on("control", "")
	control.OK("provision", named("data", "size", "1Gi"))
	for controller, isForData := range map[string]bool{"f8b3781a": false, "f8b3781c": true, "f8b3781d": true} {
		a.Controller = controller + "-1e82-4818-a1c3-63d806ec15bb"
		require.Equal(t, isForData, d.OK("attach", named("data"), "node1").Device != "", controller)
		control.OK("detach", "data", "node1")
	}
}

func TestAzureGrowsADiskPast4TiBOnlyWhileItIsDetached(t *testing.T) {
	a, s := newAzure(t, "1")
	control, grow := s.on("control", ""), []string{"expandvolume", named("data"), "", "5Ti", "1Gi"}
	control.OK("provision", named("data", "size", "1Gi", "cachingMode", "ReadOnly"))
	control.OK("attach", named("data"), "node1")
	require.Contains(t, control.Fails("InUse", grow...), "stop its pod")
	control.OK("detach", "data", "node1")
	control.OK(grow...)
	control.OK("attach", named("data"), "node1")
	require.Equal(t, "None", a.Inspect("data-").Caching, "it is now too large to be cached")
	control.OK("detach", "data", "node1")
}

func TestAzureDetachesFromAMachineThatOnlyItsDiskRemembers(t *testing.T) {
	a, s := newAzure(t, "1")
	control := s.attached()
	a.LoseMachine("node1")
	control.OK("detach", "data", "node1")
	require.False(t, *control.OK("isattached", named("data"), "node1").Attached)
}

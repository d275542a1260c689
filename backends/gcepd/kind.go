// Package gcepd is the backend for Google Compute Engine's zonal Persistent Disks. It is built on package clouddisk.
package gcepd

import (
	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

var resourceName = backends.Word("-")

// Kind describes the backend.
func Kind() backends.Kind {
	return clouddisk.Service{
		Name: "gcepd", Summary: "A Persistent Disk of Google Compute Engine",
		Zoned: true, Unit: backends.GiB, Connect: connect,
		Options: backends.Options{
			{Name: "project", Scope: backends.PoolScope, Locates: true, Required: true, Parse: backends.Word("-.:"), Help: "The project's id"},
			{Name: "credentialsFile", Scope: backends.PoolScope, Help: "A service account's key, as JSON. Without it, the instance's own account is used"},
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Default: "https://compute.googleapis.com/compute/v1/", Parse: remote.ParseURL, Help: "The API"},
			{Name: "type", Scope: backends.ClassScope, Default: defaultType, Parse: resourceName, Help: "The disk type, such as pd-ssd or hyperdisk-balanced"},
			clouddisk.ZoneOption,
			clouddisk.ZonesOption,
			backends.Refused("replication-type", "a disk is in one zone; remove it, or use the CSI driver pd.csi.storage.gke.io for regional disks", "none"),
		},
	}.Kind()
}

const defaultType = "pd-standard"

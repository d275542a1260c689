// Package vsphere serves virtual disks on vSphere's datastores.
package vsphere

import (
	"errors"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

const noPolicy = "a disk gets no storage policy of its own; set datastore to one whose default policy you want"

// Kind describes the backend.
func Kind() backends.Kind {
	return clouddisk.Service{
		Name: "vsphere", Summary: "A virtual disk on a vSphere datastore",
		Unit: backends.MiB, Connect: connect,
		Options: backends.Options{
			{Name: "url", Scope: backends.PoolScope, Locates: true, Required: true, Parse: remote.ParseURL, Help: "The vCenter"},
			{Name: "user", Scope: backends.PoolScope, Required: true, Help: "The user to log in as"},
			{Name: "passwordFile", Scope: backends.PoolScope, Required: true, Help: "A file with the password"},
			{Name: "datacenter", Scope: backends.PoolScope, Locates: true, Required: true, Parse: parseName, Help: "The datacenter of the nodes and the datastores"},
			{Name: "defaultDatastore", Scope: backends.PoolScope, Locates: true, Required: true, Parse: parseName, Help: "Where the pool's catalogue is, and its disks unless a class says otherwise"},
			{Name: "datastore", Scope: backends.ClassScope, Parse: parseName, Help: "The datastore for the disk"},
			{Name: "diskformat", Scope: backends.ClassScope, Default: "thin", Parse: backends.OneOf("thin", "zeroedthick", "eagerzeroedthick"), Help: "thin, zeroedthick or eagerzeroedthick"},
			backends.Refused("storagePolicyName", noPolicy),
			backends.Refused("hostFailuresToTolerate", noPolicy),
			backends.Refused("forceProvisioning", noPolicy),
			backends.Refused("cacheReservation", noPolicy),
			backends.Refused("diskStripes", noPolicy),
			backends.Refused("objectSpaceReservation", noPolicy),
			backends.Refused("iopsLimit", noPolicy),
		},
	}.Kind()
}

// parseName refuses the characters that vSphere would read as a pattern, or as part of a datastore path.
func parseName(text string) (string, error) {
	if text == "" || strings.ContainsAny(text, "[]*?") {
		return "", errors.New(backends.Quote(text) + " is empty, or has one of [ ] * ?")
	}
	return text, nil
}

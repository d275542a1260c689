// Package photon serves the persistent disks of VMware's Photon Controller.
package photon

import (
	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return clouddisk.Service{
		Name: "photon", Summary: "A Photon Controller persistent disk",
		Sealed: true, Unit: backends.GiB, Connect: connect,
		Options: backends.Options{
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Required: true, Parse: remote.ParseURL, Help: "The API's URL"},
			{Name: "project", Scope: backends.PoolScope, Locates: true, Required: true, Parse: backends.Word("-"), Help: "The id of the nodes' project"},
			{Name: "tokenFile", Scope: backends.PoolScope, Help: "A file with an access token, unless authentication is off"},
			{Name: "defaultFlavor", Scope: backends.PoolScope, Help: "The flavor of a disk whose class names none"},
			{Name: "flavor", Scope: backends.ClassScope, Help: "The disk's flavor"},
		},
	}.Kind()
}

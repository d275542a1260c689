// Package photon is the backend for the persistent disks of VMware's Photon Controller. It is built on package
// clouddisk.
package photon

import (
	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

// Kind describes the backend.
func Kind() backends.Kind {
	kind := clouddisk.Service{
		Name: "photon", Summary: "A Photon Controller persistent disk",
		Immutable: true, Unit: backends.GiB, Connect: connect,
		Options: backends.Options{
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Required: true, Parse: remote.ParseURL, Help: "The API's URL, which ends in /v1 for a server from March 2017 or later"},
			{Name: "project", Scope: backends.PoolScope, Locates: true, Required: true, Parse: backends.Word("-"), Help: "The id of the nodes' project"},
			{Name: "authority", Scope: backends.PoolScope, Parse: remote.ParseURL, Help: "The Lightwave server at which to sign in, unless authentication is off"},
			{Name: "user", Scope: backends.PoolScope, Help: "The user to sign in as"},
			{Name: "passwordFile", Scope: backends.PoolScope, Help: "A file with the password"},
			{Name: "tokenFile", Scope: backends.PoolScope, Help: "In place of those three: a file with an access token"},
			{Name: "defaultFlavor", Scope: backends.PoolScope, Help: "The flavor of a disk whose class names none"},
			{Name: "flavor", Scope: backends.ClassScope, Help: "The disk's flavor"},
		},
	}.Kind()
	kind.FixedSize = true
	return kind
}

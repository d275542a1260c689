// Package cinder is the backend for OpenStack Cinder volumes, which Nova attaches. It is built on package clouddisk.
package cinder

import (
	"stowage/backends"
	"stowage/backends/internal/clouddisk"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return clouddisk.Service{
		Name: "cinder", Summary: "An OpenStack Cinder volume",
		Zoned: true, Unit: backends.GiB, Connect: connect,
		Options: backends.Options{
			{Name: "cloudsFile", Scope: backends.PoolScope, Locates: true, Default: "/etc/openstack/clouds.yaml", Help: "A clouds.yaml, with its secrets in it"},
			{Name: "cloud", Scope: backends.PoolScope, Locates: true, Default: "openstack", Help: "The entry in it"},
			{Name: "ignoreVolumeAZ", Scope: backends.PoolScope, Default: "false", Parse: backends.ParseBool, Help: "For a cloud where Cinder's zones are not the nodes': a volume is not made in its node's zone, and any node may use it"},
			{Name: "type", Scope: backends.ClassScope, Help: "The volume type"},
			{Name: "availability", Scope: backends.ClassScope, Help: "The availability zone. By default, that of the pod's node"},
		},
	}.Kind()
}

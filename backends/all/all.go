// Package all lists the backends.
package all

import (
	"stowage/backends"
	"stowage/backends/azuredisk"
	"stowage/backends/cinder"
	"stowage/backends/dir"
	"stowage/backends/flocker"
	"stowage/backends/gcepd"
	"stowage/backends/glusterfs"
	"stowage/backends/image"
	"stowage/backends/internal/cephfs"
	"stowage/backends/internal/lvm"
	"stowage/backends/internal/nfs"
	"stowage/backends/internal/smb"
	"stowage/backends/photon"
	"stowage/backends/portworx"
	"stowage/backends/quobyte"
	"stowage/backends/rbd"
	"stowage/backends/vsphere"
)

// Kinds returns every backend. Those that this build leaves out have no New.
func Kinds() []backends.Kind {
	return []backends.Kind{
		image.Kind(), dir.Kind(), lvm.Kind(), rbd.Kind(), cephfs.Kind(), glusterfs.Kind(), nfs.Kind(), smb.Kind(), portworx.Kind(), quobyte.Kind(),
		cinder.Kind(), vsphere.Kind(), gcepd.Kind(), azuredisk.Kind(), photon.Kind(), flocker.Kind(),
	}
}

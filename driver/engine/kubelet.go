package engine

import (
	"path/filepath"
	"strings"
)

// The kubelet mounts a pod's volume at one of these paths, below its own directory:
//
//	pods/UID/volumes/VENDOR~DRIVER/NAME                      FlexVolume
//	pods/UID/volumes/kubernetes.io~csi/PV/mount              CSI
//	plugins/kubernetes.io/csi/volumeDevices/publish/PV/UID   CSI, for a raw block volume
const (
	csiVolumesDir = "kubernetes.io~csi"
	csiDevicesDir = "/plugins/kubernetes.io/csi/volumeDevices/publish"
)

// podDirOf returns the kubelet's directory pods/UID for the pod that a mount directory belongs to, or "" if dir is not
// a pod's volume.
func podDirOf(dir string) string {
	parent := filepath.Dir(dir)
	grandparent := filepath.Dir(parent)
	if kubelet, ok := strings.CutSuffix(grandparent, csiDevicesDir); ok {
		return filepath.Join(kubelet+"/pods", filepath.Base(dir))
	}
	switch {
	case strings.Contains(filepath.Base(parent), "~"):
		return filepath.Dir(grandparent)
	case filepath.Base(grandparent) == csiVolumesDir:
		return filepath.Join(grandparent, "../..")
	}
	return ""
}

func isPodVolume(dir string) bool { return podDirOf(dir) != "" }

// isKubeletDir reports whether dir is a pod's volume, or a directory at which the kubelet stages volumes.
func isKubeletDir(dir string) bool {
	return isPodVolume(dir) || strings.Contains(dir, "/kubernetes.io/flexvolume/") || strings.Contains(dir, "/plugins/kubernetes.io/csi/")
}

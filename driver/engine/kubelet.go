package engine

import (
	"path/filepath"
	"strings"
)

// The kubelet asks for a pod's volume at one of these, below its own directory:
//
//	pods/UID/volumes/VENDOR~DRIVER/NAME                      FlexVolume
//	pods/UID/volumes/kubernetes.io~csi/PV/mount              CSI
//	plugins/kubernetes.io/csi/volumeDevices/publish/PV/UID   CSI, for a raw block volume
const (
	csiVolumesDir = "kubernetes.io~csi"
	csiDevicesDir = "/plugins/kubernetes.io/csi/volumeDevices/publish"
)

// podDirOf returns pods/UID for the directory of a pod's volume, and otherwise nothing.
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

// isKubeletDir is also true of the directories at which the kubelet stages volumes.
func isKubeletDir(dir string) bool {
	return isPodVolume(dir) || strings.Contains(dir, "/kubernetes.io/flexvolume/") || strings.Contains(dir, "/plugins/kubernetes.io/csi/")
}

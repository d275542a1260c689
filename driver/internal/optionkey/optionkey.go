// Package optionkey names the keys of a call's JSON options that package flex reads but does not export, for the cluster
// programs that write them.
package optionkey

// The keys that the kubelet sets. The API server refuses KubernetesPrefix in a pod's or a PV's options, so the driver
// can trust them.
const (
	KubernetesPrefix = "kubernetes.io/"

	FSType       = KubernetesPrefix + "fsType"
	ReadWrite    = KubernetesPrefix + "readwrite"
	PodNamespace = KubernetesPrefix + "pod.namespace"
	PodUID       = KubernetesPrefix + "pod.uid"
	FSGroup      = KubernetesPrefix + "mounterArgs.FsGroup"
	SecretPrefix = KubernetesPrefix + "secret/"
)

// Creation returns the options that give a new volume its name, its size or its source. Under CSI these come from the
// request, so a CSI PV must not have them as attributes.
func Creation() []string {
	return []string{"name", "size", "requestBytes", "requestMiB", "requestGiB", "fromSnapshot", "fromVolume"}
}

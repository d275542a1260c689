package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/util"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/optionkey"
	"stowage/driver/kube/internal/pvsource"
)

const csiPrefix = "csi.storage.k8s.io/"

// ParameterName returns the driver's option for a parameter of a Stowage StorageClass. It refuses an option that comes
// from the claim or the pod. The driver validates all others.
func ParameterName(key string) (string, error) {
	_, notCommon := flex.CommonOptions().Find(key)
	switch folded := strings.ToLower(key); {
	case folded == csiPrefix+"fstype", folded == strings.ToLower(optionkey.FSType):
		return optionkey.FSType, nil
	case strings.HasPrefix(folded, csiPrefix) && strings.Contains(folded, "secret"):
		return "", fmt.Errorf("%s is for other CSI drivers; remove it, and put the pool's credentials in the Secret stowage-POOL", backends.Quote(key))
	case strings.HasPrefix(folded, csiPrefix):
		return "", fmt.Errorf("%s is for other CSI drivers; remove it", backends.Quote(key))
	case folded == "ephemeral":
		return "", errors.New("a claim's volume lasts as long as the claim; remove the parameter ephemeral, and give the pod a generic ephemeral volume")
	case notCommon == nil, strings.HasPrefix(key, optionkey.KubernetesPrefix):
		return "", fmt.Errorf("%s comes from each claim or pod, and cannot be a parameter of the StorageClass; remove it", backends.Quote(key))
	}
	return key, nil
}

// IsNoOpParameter reports whether a parameter can be ignored. The only one is ephemeral: "false", which a class for the
// in-tree Portworx plugin may have.
func IsNoOpParameter(key, value string) bool {
	return strings.EqualFold(key, "ephemeral") && strings.EqualFold(value, "false")
}

// translateParameters turns a StorageClass's parameters into the driver's options. An empty value counts as unset,
// because Helm charts often print one for each unset parameter.
func translateParameters(parameters map[string]string) (map[string]string, error) {
	options := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		value := parameters[key]
		if value == "" || IsNoOpParameter(key, value) {
			continue
		}
		name, err := ParameterName(key)
		if err != nil {
			return nil, err
		}
		if other, twice := options[name]; twice && !strings.EqualFold(other, value) {
			return nil, fmt.Errorf("the class gives the filesystem twice, as %s and as %s; remove one", backends.Quote(other), backends.Quote(value))
		}
		options[name] = value
	}
	return options, nil
}

// CheckClass refuses a StorageClass for Stowage that no pool could honour.
func CheckClass(class *storagev1.StorageClass) error {
	_, err := optionsOf(class)
	return err
}

func optionsOf(class *storagev1.StorageClass) (map[string]string, error) {
	mountOptions := strings.Join(mountOptionsOf(class), ",")
	if mountOptions != "" && !pvsource.IsCSI(class.Provisioner) {
		return nil, errors.New("the kubelet would not start a pod on a FlexVolume with mountOptions; remove them from the StorageClass, or use the pool's CSI driver")
	}
	options, err := translateParameters(class.Parameters)
	if err == nil && mountOptions != "" {
		options[flex.MountOptionsKey] = mountOptions // so that the driver validates them now, before any pod starts
	}
	return options, err
}

func mountOptionsOf(class *storagev1.StorageClass) []string {
	return slices.DeleteFunc(slices.Clone(class.MountOptions), func(option string) bool { return option == "" })
}

// checkClaim refuses a claim that has fields which provisioning would otherwise silently ignore. An empty field counts
// as unset, as it does for Kubernetes.
func checkClaim(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) error {
	switch spec := claim.Spec; {
	case isBlock(spec.VolumeMode) && !pvsource.IsCSI(class.Provisioner):
		return errors.New("a FlexVolume cannot be a block device; re-create the claim with a class of the pool's CSI driver")
	case spec.Selector != nil && len(spec.Selector.MatchLabels)+len(spec.Selector.MatchExpressions) > 0:
		return errors.New("a claim with a selector can only bind to a volume that exists; remove selector")
	case spec.VolumeAttributesClassName != nil && *spec.VolumeAttributesClassName != "":
		return errors.New("attribute classes are not supported; remove volumeAttributesClassName")
	case spec.Resources.Requests.Storage().CmpInt64(backends.MaxSize) > 0:
		return fmt.Errorf("%s is more than any volume can have, which is %s; re-create the claim with a smaller size", spec.Resources.Requests.Storage(), backends.FormatSize(backends.MaxSize))
	}
	return nil
}

func requestOf(claim *corev1.PersistentVolumeClaim) int64 {
	request := claim.Spec.Resources.Requests.Storage()
	if request.CmpInt64(backends.MaxSize) > 0 {
		return backends.MaxSize + 1 // Quantity.Value could overflow
	}
	return request.Value()
}

// provisionOptions returns the options for the driver's provision verb. A driver other than Stowage gets the class's
// parameters unchanged.
func (p *provisioner) provisionOptions(o controller.ProvisionOptions) (map[string]string, error) {
	bytes := o.PVC.Spec.Resources.Requests.Storage().Value()
	options := map[string]string{
		flex.NameKey:   o.PVName,
		"requestBytes": strconv.FormatInt(bytes, 10),
		"requestMiB":   strconv.FormatInt(util.RoundUpSize(bytes, backends.MiB), 10),
		"requestGiB":   strconv.FormatInt(util.RoundUpSize(bytes, backends.GiB), 10),
	}
	if !p.isStowage() {
		maps.Copy(options, o.StorageClass.Parameters)
		return options, nil
	}
	parameters, err := optionsOf(o.StorageClass)
	if err = cmp.Or(checkClaim(o.PVC, o.StorageClass), err); err != nil {
		return nil, err
	}
	maps.Copy(options, parameters)
	maps.Copy(options, ClaimOptions(o.PVC, o.PVName))
	for key, value := range o.PVC.Labels {
		options[flex.ClaimLabelPrefix+key] = value
	}
	// Pass only the annotations that the portworx backend reads. All of a claim's annotations might not fit in one
	// command-line argument.
	for key, value := range o.PVC.Annotations {
		if strings.HasPrefix(key, "px/") || strings.HasPrefix(key, "openstorage.io/") {
			options[flex.ClaimAnnotationPrefix+key] = value
		}
	}
	return options, nil
}

// ClaimOptions returns the provision options that name a volume, and say which claim it is for and how that will use it.
func ClaimOptions(claim *corev1.PersistentVolumeClaim, volume string) map[string]string {
	modes := claim.Spec.AccessModes
	options := map[string]string{
		flex.NameKey:      volume,
		flex.ClaimKey:     claim.Namespace + "/" + claim.Name,
		flex.ManyNodesKey: strconv.FormatBool(slices.Contains(modes, corev1.ReadWriteMany) || slices.Contains(modes, corev1.ReadOnlyMany)),
		flex.SinglePodKey: strconv.FormatBool(slices.Contains(modes, corev1.ReadWriteOncePod)),
	}
	if isBlock(claim.Spec.VolumeMode) {
		options[flex.VolumeModeKey] = flex.BlockMode
	}
	return options
}

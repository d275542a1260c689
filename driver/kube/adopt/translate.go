package adopt

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/kube/provisioner"
	"stowage/driver/pool"
)

// source is an in-tree volume in Stowage's terms.
type source struct {
	backend  string
	settings [][2]string // with values in YAML
	existing string
	fsType   string
	readOnly bool

	// credentials tells the operator how to give them to the pool, which is %s in it.
	credentials string
}

func isInTree(pv *corev1.PersistentVolume) bool {
	return pv.Spec.RBD != nil || pv.Spec.Glusterfs != nil || pv.Spec.PortworxVolume != nil
}

func (c Cluster) sourceOf(ctx context.Context, pv *corev1.PersistentVolume) (source, error) {
	var claimNamespace string
	if pv.Spec.ClaimRef != nil {
		claimNamespace = pv.Spec.ClaimRef.Namespace
	}
	switch spec := pv.Spec; {
	case spec.RBD != nil:
		return rbdSource(spec.RBD, claimNamespace), nil
	case spec.Glusterfs != nil:
		return c.glusterSource(ctx, spec.Glusterfs, claimNamespace)
	default:
		px := spec.PortworxVolume
		return source{backend: "portworx", existing: px.VolumeID, readOnly: px.ReadOnly}, nil
	}
}

func quoted[Value string | []string](value Value) string {
	text, _ := json.Marshal(value) // strings always encode
	return string(text)
}

func rbdSource(v *corev1.RBDPersistentVolumeSource, claimNamespace string) source {
	user := cmp.Or(v.RadosUser, "admin")
	key := "ceph auth get-key client." + user
	if ref := v.SecretRef; ref != nil {
		key = fmt.Sprintf("kubectl -n %s get secret %s -o 'jsonpath={.data.key}' | base64 -d", cmp.Or(ref.Namespace, claimNamespace), ref.Name)
	}
	s := source{
		backend: "rbd", existing: v.RBDImage, readOnly: v.ReadOnly,
		settings: [][2]string{
			{"monitors", quoted(slices.Sorted(slices.Values(v.CephMonitors)))},
			{"pool", quoted(cmp.Or(v.RBDPool, "rbd"))}, {"user", quoted(user)}, {"keyFile", "key"},
		},
		credentials: key + " | kubectl -n stowage create secret generic %s --from-file=key=/dev/stdin",
	}
	// The driver goes by the superblock, which for ext2 and ext3 says ext4.
	if v.FSType == "ext4" || v.FSType == "xfs" {
		s.fsType = v.FSType
	}
	return s
}

func (c Cluster) glusterSource(ctx context.Context, v *corev1.GlusterfsPersistentVolumeSource, namespace string) (source, error) {
	if v.EndpointsNamespace != nil {
		namespace = *v.EndpointsNamespace
	}
	endpoints, err := c.Client.CoreV1().Endpoints(namespace).Get(ctx, v.EndpointsName, metav1.GetOptions{})
	if err != nil {
		return source{}, fmt.Errorf("reading its servers from the Endpoints %s/%s: %w", namespace, v.EndpointsName, err)
	}
	var servers []string
	for _, subset := range endpoints.Subsets {
		for _, address := range subset.Addresses {
			servers = append(servers, address.IP)
		}
	}
	slices.Sort(servers)
	return source{
		backend: "glusterfs", existing: strings.Trim(v.Path, "/"), readOnly: v.ReadOnly,
		settings: [][2]string{{"servers", quoted(slices.Compact(servers))}},
	}, nil
}

// pool returns the pool that serves the source. Its name follows from its
// settings, so that every run gives the same one.
func (s source) pool() (name, text string, err error) {
	body := "backend: " + s.backend + "\n"
	if len(s.settings) > 0 {
		body += "settings:\n"
	}
	for _, setting := range s.settings {
		body += "  " + setting[0] + ": " + setting[1] + "\n"
	}
	sum := sha256.Sum256([]byte(body))
	name = fmt.Sprintf("%s-%x", s.backend, sum[:3])
	text = "name: " + name + "\n" + body
	_, err = pool.Parse([]byte(text))
	return name, text, err
}

// volume returns the PV that takes the old one's place. No provisioner will
// ever delete its storage.
func (s source) volume(old *corev1.PersistentVolume, poolName string) *corev1.PersistentVolume {
	// The dot proves to the driver that this is a PV.
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: old.Name + ".stowage", Labels: map[string]string{pool.Label: poolName}, Annotations: map[string]string{}},
		Spec:       *old.Spec.DeepCopy(),
	}
	maps.Copy(pv.Labels, old.Labels)
	maps.Copy(pv.Annotations, old.Annotations)
	for _, key := range []string{provisioner.ProvisionedByAnnotation, provisioner.CreatedByAnnotation, migratedTo, corev1.LastAppliedConfigAnnotation, corev1.MountOptionAnnotation} {
		delete(pv.Annotations, key)
	}
	pv.Annotations[adoptedFrom] = old.Name
	options := map[string]string{"existing": s.existing}
	if s.readOnly {
		options["readOnly"] = "true"
	}
	pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
		FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: pool.Vendor + "/" + poolName, FSType: s.fsType, Options: options},
	}
	pv.Spec.MountOptions = nil
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	return pv
}

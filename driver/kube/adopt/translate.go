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
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/provisioner"
	"stowage/driver/pool"
)

// source is an old plugin's or driver's volume in Stowage's terms.
type source struct {
	backend  string
	settings [][2]string // with values in YAML
	existing string
	fsType   string
	readOnly bool

	// nodeAttaches is for a backend whose controller could not detach existing disks.
	nodeAttaches bool

	// todo is what the operator must add to the pool, since no PV says it.
	todo string

	// secret has the credentials that the operator must give to the pool.
	secret *secret

	// flags are the mount options that apply to one mount, and so stay with the PV.
	flags []string

	// notes say what the translation could not keep.
	notes []string
}

func isAdoptable(pv *corev1.PersistentVolume) bool {
	return isAdoptedUnnamed(pv) || pv.Spec.NFS != nil || isCIFS(pv.Spec.FlexVolume)
}

// isAdoptedUnnamed leaves out nfs and CIFS volumes. They still work as they are, so only the operator can say that they should change.
func isAdoptedUnnamed(pv *corev1.PersistentVolume) bool {
	s := pv.Spec
	return s.RBD != nil || s.Glusterfs != nil || s.PortworxVolume != nil || s.Quobyte != nil || s.PhotonPersistentDisk != nil || s.Flocker != nil || s.CephFS != nil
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
	case spec.CephFS != nil:
		return cephfsSource(spec.CephFS, mountOptionsOf(pv), claimNamespace)
	case spec.NFS != nil:
		return nfsSource(spec.NFS, mountOptionsOf(pv))
	case spec.FlexVolume != nil:
		return cifsSource(spec.FlexVolume, claimNamespace)
	case spec.Quobyte != nil:
		return quobyteSource(spec.Quobyte), nil
	case spec.PhotonPersistentDisk != nil:
		return photonSource(spec.PhotonPersistentDisk), nil
	case spec.Flocker != nil:
		return flockerSource(spec.Flocker), nil
	default:
		return c.portworxSource(ctx, spec.PortworxVolume)
	}
}

func quoted[Value string | []string](value Value) string {
	text, _ := json.Marshal(value) // strings always encode
	return string(text)
}

func rbdSource(v *corev1.RBDPersistentVolumeSource, claimNamespace string) source {
	user := cmp.Or(v.RadosUser, "admin")
	s := source{backend: "rbd", existing: v.RBDImage, fsType: knownFSType(v.FSType), readOnly: v.ReadOnly}
	// With no Secret, the in-tree plugin used a keyring on each node.
	keyFile := quoted(cmp.Or(v.Keyring, "/etc/ceph/keyring"))
	if ref := v.SecretRef; ref != nil {
		keyFile = "key"
		s.secret = newSecret(ref, claimNamespace, keyFile, "'jsonpath={.data.key}' | base64 -d")
	}
	s.settings = [][2]string{
		{"monitors", quoted(slices.Sorted(slices.Values(v.CephMonitors)))},
		{"pool", quoted(cmp.Or(v.RBDPool, "rbd"))}, {"user", quoted(user)}, {"keyFile", keyFile},
	}
	return s
}

// portworxSource finds the servers' port as the in-tree plugin did. On OpenShift it is 17001.
func (c Cluster) portworxSource(ctx context.Context, v *corev1.PortworxVolumeSource) (source, error) {
	const usualPort, serviceName = 9001, "portworx-service"
	s := source{backend: "portworx", existing: v.VolumeID, readOnly: v.ReadOnly}
	var port int32
	switch service, err := c.Client.CoreV1().Services(metav1.NamespaceSystem).Get(ctx, serviceName, metav1.GetOptions{}); {
	case apierrors.IsNotFound(err), apierrors.IsForbidden(err):
	case err != nil:
		return s, fmt.Errorf("reading Portworx's port from the Service kube-system/%s: %w", serviceName, err)
	default:
		if i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool { return p.Port == usualPort }); i >= 0 {
			port = service.Spec.Ports[i].TargetPort.IntVal
		}
	}
	switch port {
	case 0:
		s.todo = "set endpoint unless Portworx listens on port 9001, which could not be read from the Service kube-system/" + serviceName
	case usualPort:
	default:
		s.settings = [][2]string{{"endpoint", fmt.Sprint("127.0.0.1:", port)}}
	}
	return s, nil
}

// knownFSType leaves the rest to the superblock, which for ext2 and ext3 says ext4.
func knownFSType(fsType string) string {
	if fsType == "ext4" || fsType == "xfs" {
		return fsType
	}
	return ""
}

// quobyteSource keeps the user and the group that the in-tree plugin mapped all access to.
func quobyteSource(v *corev1.QuobyteVolumeSource) source {
	registries := strings.FieldsFunc(v.Registry, func(r rune) bool { return r == ',' || r == ' ' })
	slices.Sort(registries)
	return source{
		backend: "quobyte", existing: cmp.Or(v.User, "root") + "#" + cmp.Or(v.Group, "nfsnobody") + "@" + v.Volume, readOnly: v.ReadOnly,
		settings: [][2]string{{"registry", quoted(registries)}},
	}
}

// The in-tree plugins took these services' addresses from the kubelet's own
// configuration. The stand-ins are under .invalid, which never resolves.

func photonSource(v *corev1.PhotonPersistentDiskVolumeSource) source {
	return source{
		backend: "photon", existing: strings.ToLower(v.PdID), fsType: knownFSType(v.FSType), nodeAttaches: true,
		settings: [][2]string{{"endpoint", "photon.invalid"}, {"project", "unknown"}},
		todo:     "set endpoint and project as in the cloud provider's configuration, and authority, user and passwordFile unless authentication is off",
	}
}

func flockerSource(v *corev1.FlockerVolumeSource) source {
	return source{
		backend: "flocker", existing: cmp.Or(v.DatasetUUID, v.DatasetName),
		settings: [][2]string{{"endpoint", "flocker.invalid:4523"}},
		todo:     "set endpoint as in the kubelet's FLOCKER_CONTROL_SERVICE_HOST and _PORT, and caFile, certFile and keyFile unless they are in /etc/flocker",
	}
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
	if s.nodeAttaches {
		body += "attach: node\n"
	}
	if len(s.settings) > 0 {
		body += "settings:\n"
	}
	for _, setting := range s.settings {
		body += "  " + setting[0] + ": " + setting[1] + "\n"
	}
	identity := body
	if s.secret != nil && s.secret.hasUser {
		identity += s.secret.namespace + "/" + s.secret.name
	}
	sum := sha256.Sum256([]byte(identity))
	name = fmt.Sprintf("%s-%x", s.backend, sum[:3])
	text = "name: " + name + "\n" + body
	if s.todo != "" {
		text += "# Before you install this pool, " + s.todo + ". Keep its name.\n"
	}
	if s.secret != nil {
		advice, err := s.secret.advice(name)
		if err != nil {
			return "", "", err
		}
		text += advice
	}
	if _, err := pool.Parse([]byte(text)); err != nil {
		return "", "", backends.ErrInvalid.Errorf("its source makes no valid pool: %w", err)
	}
	return name, text, nil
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
	if len(s.flags) > 0 {
		options["mountOptions"] = strings.Join(s.flags, ",")
	}
	pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
		FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: pool.Vendor + "/" + poolName, FSType: s.fsType, Options: options},
	}
	pv.Spec.MountOptions = nil
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	return pv
}

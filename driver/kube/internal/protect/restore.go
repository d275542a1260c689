package protect

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/wait"

	"stowage/driver/flex"
	"stowage/driver/host"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// A restore creates the claim, then the volume, then the PV. The claim names its PV from the start, so that no
// provisioner gives it an empty volume. These annotations on the claim let a repeated command resume the restore.
const (
	sourceAnnotation   = pool.Vendor + "/restored-from"
	restoredAnnotation = pool.Vendor + "/restored-at"
	viaAnnotation      = pool.Vendor + "/restored-on"
)

// restoreSource is the snapshot or backup from which a claim is restored.
type restoreSource struct {
	// id identifies the source, so that a repeat of this restore can be told from a different one.
	id string

	// via is the node that creates the volume. node is the same for a node-local pool, and empty for a shared one.
	pool, via, node string
	size            int64
	isBlock         bool

	// formerVolume names the volume that the source was taken of. If its PV still exists, the new claim gets the same
	// class, front end and access modes.
	formerVolume string

	// provision creates the volume, given the options that describe the claim. It is idempotent.
	provision func(ctx context.Context, options map[string]string) (flex.Reply, error)
}

// Restored is the report of restore.
type Restored struct {
	Namespace string `json:"namespace"`
	Claim     string `json:"claim"`
	Class     string `json:"class"`
	Volume    string `json:"volume"`
	Node      string `json:"node,omitempty"`
	Source    string `json:"source"`

	// Earlier is set if an earlier run already created the claim's PV. Pods may have changed the data since.
	Earlier bool `json:"earlier,omitempty"`
}

// Print writes one line.
func (r Restored) Print(w io.Writer) {
	format := "restored %[3]s as claim %[1]s/%[2]s, of class %[4]s\n"
	if r.Earlier {
		format = "claim %s/%s was restored earlier from %s, with class %s, and its data is left as it is\n"
	}
	commandline.Printf(w, format, r.Namespace, r.Claim, r.Source, r.Class)
}

// RestoreSnapshot creates a new bound claim from a snapshot, which is NAME in the claim's namespace, or NAMESPACE/NAME.
// class may be empty.
func RestoreSnapshot(ctx context.Context, c *cluster.Cluster, namespace, claim, class, snapshot string) (Restored, error) {
	owner, name, isQualified := strings.Cut(snapshot, "/")
	if !isQualified {
		owner, name = namespace, snapshot
	}
	if !pool.IsDNSLabel(owner) {
		return Restored{}, errors.New("--snapshot takes NAME or NAMESPACE/NAME")
	}
	s, err := findSnapshot(ctx, c, owner, name)
	if err != nil {
		return Restored{}, err
	}
	from := restoreSource{id: fmt.Sprintf("snapshot %s/%s of %s", owner, name, s.Taken.Format(time.RFC3339)), pool: s.Pool, via: s.via, node: s.Node, size: s.Size, isBlock: s.VolumeMode == flex.BlockMode}
	if s.Claim != "" {
		from.formerVolume = s.Volume
	}
	from.provision = func(ctx context.Context, options map[string]string) (flex.Reply, error) {
		options["fromSnapshot"] = s.NameInPool
		return callProvision(ctx, c, s.via, s.Pool, options)
	}
	return restore(ctx, c, namespace, claim, class, from)
}

func restore(ctx context.Context, c *cluster.Cluster, namespace, name, class string, from restoreSource) (r Restored, err error) {
	claims := c.Client.CoreV1().PersistentVolumeClaims(namespace)
	nodeLabels, err := labelsFor(ctx, c, from)
	if err != nil {
		return r, err
	}
	claim, err := claims.Get(ctx, name, metav1.GetOptions{})
	isNew := apierrors.IsNotFound(err)
	if isNew {
		claim, err = createClaim(ctx, c, namespace, name, class, from)
	}
	if err != nil {
		return r, err
	}
	if claim.Annotations[sourceAnnotation] != from.id || !strings.HasSuffix(claim.Spec.VolumeName, "."+from.pool) || claim.Spec.StorageClassName == nil || claim.DeletionTimestamp != nil {
		return r, fmt.Errorf("claim %s/%s exists; restore to a new name, or put that claim back with `kubectl stowage snapshot rollback`", namespace, name)
	}
	r = Restored{Namespace: namespace, Claim: name, Class: *claim.Spec.StorageClassName, Volume: claim.Spec.VolumeName, Node: from.node, Source: from.id}
	if class != "" && class != r.Class {
		return r, fmt.Errorf("claim %s/%s exists with class %s; leave out --class, or restore to a new name", namespace, name, r.Class)
	}
	host.Checkpoint("claim-created")
	_, err = c.Client.CoreV1().PersistentVolumes().Get(ctx, r.Volume, metav1.GetOptions{})
	if r.Earlier = err == nil; apierrors.IsNotFound(err) {
		err = createVolume(ctx, c, claim, from, nodeLabels)
	}
	if isNew && cluster.IsFinal(err) {
		return r, errors.Join(err, claims.Delete(ctx, name, *metav1.NewPreconditionDeleteOptions(string(claim.UID))))
	}
	if err == nil {
		err = awaitBinding(ctx, c, claim)
	}
	if err != nil {
		return r, fmt.Errorf("%w; claim %s/%s waits until the same command finishes it", err, namespace, name)
	}
	return r, nil
}

// labelsFor returns the labels that a node needs in order to mount the new volume.
func labelsFor(ctx context.Context, c *cluster.Cluster, from restoreSource) (map[string]string, error) {
	if from.node == "" {
		p, err := pool.Parse([]byte(c.Pools[from.pool]))
		if err != nil {
			return nil, fmt.Errorf("reading the agents' pool %s: %w", from.pool, err)
		}
		return p.Nodes, nil
	}
	node, err := c.Client.CoreV1().Nodes().Get(ctx, from.node, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if node.Labels[corev1.LabelHostname] == "" {
		return nil, fmt.Errorf("node %s has no label %s, so no volume can be tied to it; restore the label", from.node, corev1.LabelHostname)
	}
	return map[string]string{corev1.LabelHostname: node.Labels[corev1.LabelHostname]}, nil
}

func createClaim(ctx context.Context, c *cluster.Cluster, namespace, name, class string, from restoreSource) (*corev1.PersistentVolumeClaim, error) {
	former, err := c.PVOfVolume(ctx, from.pool, from.formerVolume)
	if err != nil {
		return nil, err
	}
	modes, volumeMode, ownClass := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, corev1.PersistentVolumeFilesystem, pool.Provisioner(from.pool)
	if from.isBlock {
		volumeMode, ownClass = corev1.PersistentVolumeBlock, pool.CSIClass(from.pool)
	}
	if former != nil {
		modes, class = former.Spec.AccessModes, cmp.Or(class, former.Spec.StorageClassName)
	}
	class = cmp.Or(class, ownClass)
	if _, err := classFor(ctx, c, class, from); err != nil {
		return nil, err
	}
	return c.Client.CoreV1().PersistentVolumeClaims(namespace).Create(ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{sourceAnnotation: from.id, viaAnnotation: from.via}},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: modes, VolumeMode: &volumeMode, StorageClassName: &class, VolumeName: fmt.Sprintf("pvc-%s.%s", uuid.NewUUID(), from.pool),
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(from.size, resource.BinarySI)}},
		},
	}, metav1.CreateOptions{})
}

func classFor(ctx context.Context, c *cluster.Cluster, name string, from restoreSource) (*storagev1.StorageClass, error) {
	noClass := fmt.Errorf("pool %s, which has the data, has no class %q; name one of its classes with --class", from.pool, name)
	class, err := c.Client.StorageV1().StorageClasses().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, cmp.Or(swap.IgnoreNotFound(err), noClass)
	}
	if made, _ := pvsource.OfProvisioner(class.Provisioner); made.Pool != from.pool {
		return nil, noClass
	}
	former, err := c.PVOfVolume(ctx, from.pool, from.formerVolume)
	if former != nil {
		class = cluster.KeepingFrontEnd(class, former)
	}
	if from.isBlock && !pvsource.IsCSI(class.Provisioner) {
		return nil, fmt.Errorf("the snapshot is of a raw block volume, which FlexVolume cannot serve; name a CSI class with --class, such as %s", pool.CSIClass(from.pool))
	}
	return class, err
}

func createVolume(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim, from restoreSource, nodeLabels map[string]string) error {
	class, err := classFor(ctx, c, *claim.Spec.StorageClassName, from)
	if err != nil {
		return err
	}
	reply, err := from.provision(ctx, agent.ClaimOptions(claim, claim.Spec.VolumeName))
	if err != nil {
		return err
	}
	if reply.Volume == nil {
		return errors.New("the driver did not describe the volume")
	}
	host.Checkpoint("volume-made")
	pv := agent.VolumeFor(claim, class, from.pool, *reply.Volume, from.node, nodeLabels)
	if pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		pv.Finalizers = []string{agent.Finalizer}
	}
	if _, err = c.Client.CoreV1().PersistentVolumes().Create(ctx, pv, metav1.CreateOptions{}); apierrors.IsAlreadyExists(err) {
		return nil // a concurrent run of the same command created it
	}
	return err
}

// awaitBinding waits for the claim to be Bound. It annotates the claim meanwhile, because the PV controller would
// otherwise not look at it until its next periodic sync.
func awaitBinding(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim) error {
	const period = 200 * time.Millisecond
	claims := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace)
	err := wait.PollUntilContextTimeout(ctx, period, c.Timeout, true, func(ctx context.Context) (bool, error) {
		now, err := claims.Get(ctx, claim.Name, metav1.GetOptions{})
		if err != nil || now.Status.Phase == corev1.ClaimBound {
			return true, err
		}
		patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, restoredAnnotation, time.Now().UTC().Format(time.RFC3339))
		_, err = claims.Patch(ctx, claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		return false, err
	})
	if wait.Interrupted(err) {
		return errors.New("the volume is made, but Kubernetes has not bound it; `kubectl describe pvc` says why")
	}
	return err
}

// callProvision runs the driver's provision verb on a node.
func callProvision(ctx context.Context, c *cluster.Cluster, node, poolName string, options map[string]string) (flex.Reply, error) {
	text, err := json.Marshal(options)
	if err != nil {
		return flex.Reply{}, err
	}
	return cluster.Call[flex.Reply](ctx, c, node, poolName, "provision", string(text))
}

// Package volumes lists, describes and destroys a cluster's flex volumes and Stowage's CSI volumes. It uses only the
// Kubernetes API, and leaves deleting the data to the provisioners.
package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/provisioner"
)

var errForeign = errors.New("it is not a volume of Stowage or of a flex provisioner")

// Cluster is the cluster whose volumes are managed.
type Cluster struct{ Client kubernetes.Interface }

// Volume summarises a PersistentVolume. If Error is set, the only other field is Name.
type Volume struct {
	Name     string `json:"name"`
	Capacity int64  `json:"capacity,omitempty"`
	Driver   string `json:"driver,omitempty"`
	Pool     string `json:"pool,omitempty"`
	Node     string `json:"node,omitempty"`
	Claim    string `json:"claim,omitempty"`
	Status   string `json:"status,omitempty"`
	Retained bool   `json:"retained"`
	Error    string `json:"error,omitempty"`
}

func isOurs(pv *corev1.PersistentVolume) bool {
	_, isStowage := pvsource.Of(pv)
	return isStowage || pv.Spec.FlexVolume != nil && pv.Annotations[provisioner.CreatedByAnnotation] == provisioner.CreatedBy
}

func summarise(pv *corev1.PersistentVolume) Volume {
	source, _ := pvsource.Of(pv)
	v := Volume{
		Name: pv.Name, Capacity: pv.Spec.Capacity.Storage().Value(), Pool: source.Pool,
		Node: cmp.Or(pv.Annotations[provisioner.NodeAnnotation], cluster.HostnameOf(pv)), Status: string(pv.Status.Phase),
		Retained: pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain,
	}
	if source.CSI {
		v.Driver = pv.Spec.CSI.Driver
	} else {
		v.Driver = pv.Spec.FlexVolume.Driver
	}
	if claim := pv.Spec.ClaimRef; claim != nil {
		v.Claim = claim.Namespace + "/" + claim.Name
	}
	return v
}

// Volumes is the report of `volumes list` and `volumes describe`.
type Volumes []Volume

// Print writes a table.
func (list Volumes) Print(w io.Writer) {
	fmt.Fprintln(w, "NAME\tCAPACITY\tPOOL\tNODE\tCLAIM\tSTATUS\tRETAINED")
	for _, v := range list {
		if v.Error == "" {
			commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%t\n", v.Name, backends.FormatSize(v.Capacity), cmp.Or(v.Pool, v.Driver),
				cmp.Or(v.Node, "-"), cmp.Or(v.Claim, "-"), v.Status, v.Retained)
		}
	}
}

// Err names the volumes that could not be described.
func (list Volumes) Err() error {
	var errs []error
	for _, v := range list {
		if v.Error != "" {
			errs = append(errs, fmt.Errorf("%s: %s", v.Name, v.Error))
		}
	}
	return errors.Join(errs...)
}

// List returns the volumes, sorted by name.
func (c Cluster) List(ctx context.Context) (Volumes, error) {
	all, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	list := Volumes{}
	for i := range all.Items {
		if pv := &all.Items[i]; isOurs(pv) {
			list = append(list, summarise(pv))
		}
	}
	return list, nil
}

// Describe returns an entry for each name, in order.
func (c Cluster) Describe(ctx context.Context, names []string) Volumes {
	return inParallel(names, func(name string) Volume {
		pv, err := c.get(ctx, name)
		if err != nil {
			return Volume{Name: name, Error: err.Error()}
		}
		return summarise(pv)
	})
}

func (c Cluster) get(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err == nil && !isOurs(pv) {
		return nil, errForeign
	}
	return pv, err
}

// inParallel runs work for all names at once, and returns the results in order. The client's rate limit protects the
// API server.
func inParallel[Result any](names []string, work func(name string) Result) []Result {
	results := make([]Result, len(names))
	var workers sync.WaitGroup
	for i, name := range names {
		workers.Go(func() { results[i] = work(name) })
	}
	workers.Wait()
	return results
}

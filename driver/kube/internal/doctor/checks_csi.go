package doctor

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/snapshotapi"
	"stowage/driver/pool"
)

// csiPools returns the pools that this command includes and that have a CSI driver. It skips an invalid pool file,
// which the agents report.
func csiPools(c *cluster.Cluster) map[string]pool.Pool {
	pools := map[string]pool.Pool{}
	for name, text := range c.Pools {
		if spec, err := pool.Parse([]byte(text)); err == nil && spec.CSI && c.IncludesPool(name) {
			pools[name] = spec
		}
	}
	return pools
}

// diagnoseCSI reports CSI PVs that no driver serves, and CSIDriver objects that are missing or do not match their pool.
func diagnoseCSI(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	pools := csiPools(c)
	volumes, err := c.ListPVs(ctx)
	if err != nil {
		return err
	}
	for i := range volumes {
		if s, _ := pvsource.Of(&volumes[i]); s.CSI && c.HasPool(s.Pool) && !pools[s.Pool].CSI {
			d.Add("", s.Pool, backends.Fault, "csi", volumes[i].Name, "it is a CSI volume, and its pool has no CSI driver, so its pods can neither start nor stop",
				"give the pool `csi: true` again; `kubectl stowage convert CLAIM --to flex` then frees a claim of it")
		}
	}
	if len(pools) == 0 {
		return nil
	}
	drivers, err := c.Client.StorageV1().CSIDrivers().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		driver := pool.CSIDriver(name)
		if !slices.ContainsFunc(drivers.Items, func(o storagev1.CSIDriver) bool {
			return o.Name == driver && o.Spec.AttachRequired != nil && *o.Spec.AttachRequired == pools[name].ControllerAttaches
		}) {
			d.Add("", name, backends.Fault, "csi", driver, "its CSIDriver is missing, or differs from the pool on whether volumes are attached, so its pods will not start",
				"delete that object if it is there, and install Stowage again")
		}
	}
	return diagnoseSnapshots(ctx, c, d, pools)
}

// diagnoseSnapshots reports whatever would leave a VolumeSnapshot in a node-local pool pending. It reports nothing if
// the snapshot CRDs are not installed.
func diagnoseSnapshots(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis, pools map[string]pool.Pool) error {
	const longWait = 10 * time.Second
	maps.DeleteFunc(pools, func(_ string, p pool.Pool) bool { return p.Kind.Reach != backends.OwnNode })
	if len(pools) == 0 {
		return nil
	}
	client, err := dynamic.NewForConfig(c.Config)
	if err != nil {
		return err
	}
	contents, err := client.Resource(snapshotapi.Contents).List(ctx, metav1.ListOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	for i := range contents.Items {
		content, err := snapshotapi.Decode[snapshotapi.Content](&contents.Items[i])
		if err != nil {
			return err
		}
		s, _ := pvsource.OfProvisioner(content.Spec.Driver)
		add := func(problem, remedy string) {
			d.Add("", s.Pool, backends.Warning, "snapshots", content.Spec.Snapshot.Namespace+"/"+content.Spec.Snapshot.Name, problem, remedy)
		}
		switch node := content.Node(); {
		case !pools[s.Pool].CSI || node != "" && c.Agents[node] != nil:
		case node != "":
			add("its node "+node+" has left the cluster, or has no agent", "bring that back or, to give up the snapshot, remove the finalizer of VolumeSnapshotContent "+content.Name)
		case content.Spec.Source.VolumeHandle != "":
			add("the snapshot controller did not say which node is to take it", "run that with "+snapshotapi.DistributedFlag+", and re-create the VolumeSnapshot")
		case content.IsProtected() && time.Since(content.CreationTimestamp.Time) > longWait:
			add("no node has the snapshot that VolumeSnapshotContent "+content.Name+" names", "re-create that, with a nameInPool from `kubectl stowage snapshot ls -A -o json`")
		}
	}
	return diagnoseSnapshotController(ctx, c, d)
}

// diagnoseSnapshotController reports a snapshot controller that is not in distributed mode. It recognises the
// controller by its image. A managed cluster may hide the controller, and then only the VolumeSnapshotContents reveal
// its mode.
func diagnoseSnapshotController(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	deployments, err := c.Client.AppsV1().Deployments(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, deployment := range deployments.Items {
		if slices.ContainsFunc(deployment.Spec.Template.Spec.Containers, isCentralSnapshotController) {
			d.Add("", "", backends.Warning, "snapshots", deployment.Namespace+"/"+deployment.Name, "the snapshot controller is not in distributed mode, so no VolumeSnapshot is taken in a node-local pool",
				"give it "+snapshotapi.DistributedFlag+", and the right to get, list and watch nodes")
		}
	}
	return nil
}

func isCentralSnapshotController(container corev1.Container) bool {
	isDistributed := slices.ContainsFunc(slices.Concat(container.Command, container.Args), func(arg string) bool {
		flag, value, _ := strings.Cut(arg, "=")
		isOn, _ := backends.ParseBool(cmp.Or(value, "true"))
		return strings.TrimLeft(flag, "-") == strings.TrimLeft(snapshotapi.DistributedFlag, "-") && isOn == "true"
	})
	return strings.Contains(path.Base(container.Image), "snapshot-controller") && !isDistributed
}

package uninstall

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"

	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/snapshotapi"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// The annotations that Helm puts on the objects it installs.
const (
	helmName      = "meta.helm.sh/release-name"
	helmNamespace = "meta.helm.sh/release-namespace"
)

func (u *uninstall) dryRun() []string {
	if u.DryRun {
		return []string{metav1.DryRunAll}
	}
	return nil
}

// object is an object to delete, with its client's Delete method.
type object struct {
	kind, name string
	delete     func(context.Context, string, metav1.DeleteOptions) error
}

// deleteCustom returns a Delete function for a custom resource.
func (u *uninstall) deleteCustom(resource schema.GroupVersionResource, namespace string) func(context.Context, string, metav1.DeleteOptions) error {
	return func(ctx context.Context, name string, o metav1.DeleteOptions) error {
		client, err := dynamic.NewForConfig(u.Config)
		if err != nil {
			return err
		}
		return client.Resource(resource).Namespace(namespace).Delete(ctx, name, o)
	}
}

func (u *uninstall) remove(ctx context.Context, objects ...object) error {
	for _, o := range objects {
		switch err := o.delete(ctx, o.name, metav1.DeleteOptions{DryRun: u.dryRun()}); {
		case err == nil:
			u.Removed = append(u.Removed, o.kind+" "+o.name)
		case !apierrors.IsNotFound(err):
			return fmt.Errorf("deleting %s %s: %w", o.kind, o.name, err)
		}
	}
	return nil
}

// isOurs reports whether a provisioner belongs to a pool that is being uninstalled.
func (u *uninstall) isOurs(provisioner string) bool {
	made, ok := pvsource.OfProvisioner(provisioner)
	return ok && u.IncludesPool(made.Pool)
}

// removeClasses deletes the pools' StorageClasses and VolumeSnapshotClasses. That includes those that the user created,
// since their claims would wait for ever.
func (u *uninstall) removeClasses(ctx context.Context) error {
	client := u.Client.StorageV1().StorageClasses()
	classes, err := client.List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	var objects []object
	for _, class := range classes.Items {
		if u.isOurs(class.Provisioner) {
			objects = append(objects, object{"StorageClass", class.Name, client.Delete})
		}
	}
	snapshotClasses, err := u.ListCustom(ctx, snapshotapi.Classes)
	if err != nil {
		return err
	}
	for _, class := range snapshotClasses {
		if driver, _, _ := unstructured.NestedString(class.Object, "driver"); u.isOurs(driver) {
			objects = append(objects, object{"VolumeSnapshotClass", class.GetName(), u.deleteCustom(snapshotapi.Classes, "")})
		}
	}
	return u.remove(ctx, objects...)
}

// removePoolFiles removes the pools from the ConfigMap, so that an agent that restarts does not install them again.
func (u *uninstall) removePoolFiles(ctx context.Context) error {
	for _, name := range slices.Sorted(maps.Keys(u.Pools)) {
		if !u.IncludesPool(name) {
			continue
		}
		patch := fmt.Appendf(nil, `{"data": {%q: null}}`, name+".yaml")
		if _, err := u.Client.CoreV1().ConfigMaps(u.AgentNamespace).Patch(ctx, cluster.PoolsConfigMap, types.MergePatchType, patch, metav1.PatchOptions{DryRun: u.dryRun()}); err != nil {
			return err
		}
		u.Removed = append(u.Removed, "pool "+name+" from the agents' ConfigMap")
	}
	return nil
}

func (u *uninstall) removePoolObjects(ctx context.Context) error {
	storage := u.Client.StorageV1()
	capacities, err := storage.CSIStorageCapacities(u.AgentNamespace).List(ctx, metav1.ListOptions{LabelSelector: pool.Label})
	if err != nil {
		return err
	}
	drivers, err := storage.CSIDrivers().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	leases, err := u.Client.CoordinationV1().Leases(u.AgentNamespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	var objects []object
	for _, c := range capacities.Items {
		if u.IncludesPool(c.Labels[pool.Label]) {
			objects = append(objects, object{"CSIStorageCapacity", c.Name, storage.CSIStorageCapacities(u.AgentNamespace).Delete})
		}
	}
	for _, d := range drivers.Items {
		if u.isOurs(d.Name) {
			objects = append(objects, object{"CSIDriver", d.Name, storage.CSIDrivers().Delete})
		}
	}
	for _, l := range leases.Items {
		if u.isOurs(l.Name) || l.Name == pool.Vendor && u.Pool == "" {
			objects = append(objects, object{"Lease", l.Name, u.Client.CoordinationV1().Leases(u.AgentNamespace).Delete})
		}
	}
	return u.remove(ctx, objects...)
}

// removeAgents restarts the agents after one pool has been removed, or deletes their DaemonSet if all have.
func (u *uninstall) removeAgents(ctx context.Context) error {
	if u.Pool == "" {
		return u.removeDaemonSet(ctx)
	}
	if !u.HasPool(u.Pool) {
		return nil
	}
	u.Kept = append(u.Kept, "your own values or flags; take the pool out of them, or the next upgrade installs it again")
	return u.Client.CoreV1().Pods(u.AgentNamespace).DeleteCollection(ctx, metav1.DeleteOptions{DryRun: u.dryRun()}, metav1.ListOptions{LabelSelector: agent.Selector})
}

func (u *uninstall) removeDaemonSet(ctx context.Context) error {
	if u.DaemonSet != nil {
		patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, driversRemoved, time.Now().UTC().Format(time.RFC3339))
		if _, err := u.Client.CoreV1().Namespaces().Patch(ctx, u.AgentNamespace, types.MergePatchType, patch, metav1.PatchOptions{DryRun: u.dryRun()}); err != nil {
			return err
		}
	}
	if err := u.remove(ctx, object{"DaemonSet", pool.Vendor, u.Client.AppsV1().DaemonSets(u.AgentNamespace).Delete}); err != nil {
		return err
	}
	// Wait for the agents to stop, since one that is still running would re-create its Lease.
	const pause, timeout = 250 * time.Millisecond, 15 * time.Second
	_ = wait.PollUntilContextTimeout(ctx, pause, timeout, true, func(ctx context.Context) (bool, error) { // ignore a timeout: a pod on a dead node never stops
		pods, err := u.Client.CoreV1().Pods(u.AgentNamespace).List(ctx, metav1.ListOptions{LabelSelector: agent.Selector})
		return u.DryRun || err == nil && len(pods.Items) == 0, nil
	})
	return nil
}

// removeShared deletes the objects that all pools share. The ClusterRoleBinding goes last, because a repeated run needs
// it to find the namespace.
func (u *uninstall) removeShared(ctx context.Context) error {
	if u.Pool != "" {
		return nil
	}
	core, rbac, admission := u.Client.CoreV1(), u.Client.RbacV1(), u.Client.AdmissionregistrationV1()
	monitoring := schema.GroupVersion{Group: "monitoring.coreos.com", Version: "v1"}
	const noInline = pool.Vendor + "-no-inline"
	if err := u.remove(ctx,
		object{"PodMonitor", pool.Vendor, u.deleteCustom(monitoring.WithResource("podmonitors"), u.AgentNamespace)},
		object{"PrometheusRule", pool.Vendor, u.deleteCustom(monitoring.WithResource("prometheusrules"), u.AgentNamespace)},
		object{"ValidatingAdmissionPolicyBinding", noInline, admission.ValidatingAdmissionPolicyBindings().Delete},
		object{"ValidatingAdmissionPolicy", noInline, admission.ValidatingAdmissionPolicies().Delete},
		object{"ConfigMap", cluster.PoolsConfigMap, core.ConfigMaps(u.AgentNamespace).Delete},
		object{"RoleBinding", pool.Vendor, rbac.RoleBindings(u.AgentNamespace).Delete},
		object{"Role", pool.Vendor, rbac.Roles(u.AgentNamespace).Delete},
		object{"ServiceAccount", pool.Vendor, core.ServiceAccounts(u.AgentNamespace).Delete},
		object{"ClusterRole", pool.Vendor, rbac.ClusterRoles().Delete},
	); err != nil {
		return err
	}
	if err := u.noteHelmRelease(ctx); err != nil {
		return err
	}
	u.Kept = append(u.Kept, fmt.Sprintf("namespace %s, which may hold your Secrets; `kubectl delete namespace %[1]s` removes it", u.AgentNamespace))
	return u.remove(ctx, object{"ClusterRoleBinding", pool.Vendor, rbac.ClusterRoleBindings().Delete})
}

// noteHelmRelease tells the user how to remove Helm's record of the release. It does not remove that itself, since the
// release may be of a larger chart that includes Stowage.
func (u *uninstall) noteHelmRelease(ctx context.Context) error {
	binding, err := u.Client.RbacV1().ClusterRoleBindings().Get(ctx, pool.Vendor, metav1.GetOptions{})
	if err == nil && binding.Annotations[helmName] != "" {
		u.Kept = append(u.Kept, fmt.Sprintf("Helm's record of the release; `helm uninstall %s -n %s` removes it", binding.Annotations[helmName], binding.Annotations[helmNamespace]))
	}
	return swap.IgnoreNotFound(err)
}

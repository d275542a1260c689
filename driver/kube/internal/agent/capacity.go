package agent

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	storageapply "k8s.io/client-go/applyconfigurations/storage/v1"
	"k8s.io/client-go/tools/cache"

	"stowage/backends"
	"stowage/driver/pool"
)

// withholdTime is how long withhold lowers the published capacity. It outlasts the scheduler's retry of a pod, which
// comes within ten seconds.
const withholdTime = 15 * time.Second

// publisher maintains a CSIStorageCapacity for each StorageClass of each node-local pool that accepts new volumes on
// this node. The scheduler uses those objects even for a class that has no CSI driver.
type publisher struct {
	changed signal

	mutex     sync.Mutex
	published map[string]classCapacity // by class
}

// classCapacity is the capacity that is published for one StorageClass on this node.
type classCapacity struct {
	pool string

	// share is the filesystem's free space divided among the pools on it, so that they add up to the disk. largest is
	// the maximum size of one new volume, and is the figure that the scheduler uses.
	share, largest int64
}

func (a *agent) publishCapacity(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), a.caches.synced) {
		return
	}
	if a.DaemonSet != nil {
		a.loadPublished(ctx)
	}
	for refreshed := time.Now(); ctx.Err() == nil; {
		// Republish now and then even if nothing has changed: the objects may have been deleted, or the node
		// relabelled.
		refresh := time.Since(refreshed) >= measurePeriod
		if refresh {
			refreshed = time.Now()
		}
		err := a.publish(ctx, refresh)
		if ctx.Err() != nil {
			return
		}
		a.setProblem("capacity", wrap("this node's free space cannot be published, so the scheduler may pass it over", err), "check the agent's rights, and any quota or admission rule")
		if err != nil {
			sleep(ctx, settleTime, nil)
			continue
		}
		sleep(ctx, measurePeriod, a.capacity.changed)
	}
}

// loadPublished records the objects that a previous agent published for this node, so that publish deletes those of
// pools that no longer exist.
func (a *agent) loadPublished(ctx context.Context) {
	all, err := a.Client.StorageV1().CSIStorageCapacities(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: pool.Label, ResourceVersion: "0"})
	if err != nil {
		return // an older release's role does not allow the list
	}
	a.capacity.mutex.Lock()
	defer a.capacity.mutex.Unlock()
	for _, c := range all.Items {
		if _, known := a.capacity.published[c.StorageClassName]; !known && c.Name == backends.Key(a.Node, c.StorageClassName) {
			a.capacity.published[c.StorageClassName] = classCapacity{}
		}
	}
}

// desiredCapacities returns what should be published, by class. It also returns the classes whose pools have not been
// measured yet, and whose objects must therefore be left alone.
func (a *agent) desiredCapacities() (desired map[string]classCapacity, unmeasured []string) {
	open, poolsOnDevice := map[*provisioner]poolSpace{}, map[string]int64{}
	for _, p := range a.pools {
		if s := p.currentState(); p.isNodeLocal() && s.checked && p.checkAvailable() == nil {
			open[p] = s.space
			poolsOnDevice[s.space.Device]++
		}
	}
	desired = map[string]classCapacity{}
	for _, class := range allCached[storagev1.StorageClass](a.caches.classes) {
		p := a.poolNamed(class.Provisioner)
		space, isOpen := open[p]
		if p != nil && !p.currentState().checked {
			unmeasured = append(unmeasured, class.Name)
		}
		if !isOpen || p.checkAvailableFor(class.Provisioner) != nil {
			continue
		}
		if limit, isWithheld := a.recent.Get("withheld " + class.Name); isWithheld {
			bytes, _ := limit.(int64)
			space.Largest = min(space.Largest, bytes)
		}
		desired[class.Name] = classCapacity{p.pool.Name, wholeMiB(space.Free / poolsOnDevice[space.Device]), wholeMiB(space.Largest)}
	}
	return desired, unmeasured
}

func wholeMiB(bytes int64) int64 { return bytes / backends.MiB * backends.MiB }

// withhold briefly publishes a maximum volume size just below size for the class. Without that, the scheduler would
// select this node again for a claim that the node has just rejected.
func (a *agent) withhold(ctx context.Context, class string, size int64) {
	a.recent.Set("withheld "+class, size-1, withholdTime)
	time.AfterFunc(withholdTime+time.Second, a.capacity.changed.send)
	if a.publish(ctx, false) != nil {
		a.capacity.changed.send() // publishCapacity retries, and reports the error
	}
}

func (a *agent) publish(ctx context.Context, evenIfUnchanged bool) error {
	a.capacity.mutex.Lock()
	defer a.capacity.mutex.Unlock()
	published := a.capacity.published
	desired, unmeasured := a.desiredCapacities()
	ownNode := sync.OnceValues(func() (*corev1.Node, error) { return a.ownNode(ctx) })
	var errs []error
	for class, o := range desired {
		if published[class] == o && !evenIfUnchanged {
			continue
		}
		node, err := ownNode()
		if err != nil {
			return err
		}
		if err := a.apply(ctx, node, class, o); err != nil {
			o, errs = classCapacity{}, append(errs, err)
		}
		published[class] = o
	}
	for class := range maps.Clone(published) {
		if _, isDesired := desired[class]; isDesired || slices.Contains(unmeasured, class) {
			continue
		}
		err := a.Client.StorageV1().CSIStorageCapacities(a.Namespace).Delete(ctx, backends.Key(a.Node, class), metav1.DeleteOptions{})
		if err != nil && !apierrors.IsNotFound(err) {
			errs = append(errs, err)
			continue
		}
		delete(published, class)
	}
	return errors.Join(errs...)
}

func (a *agent) apply(ctx context.Context, node *corev1.Node, class string, o classCapacity) error {
	capacity := storageapply.CSIStorageCapacity(backends.Key(a.Node, class), a.Namespace).
		WithLabels(map[string]string{pool.Label: o.pool}).
		WithOwnerReferences(metaapply.OwnerReference().WithAPIVersion("v1").WithKind("Node").WithName(node.Name).WithUID(node.UID)).
		WithStorageClassName(class).
		WithNodeTopology(metaapply.LabelSelector().WithMatchLabels(map[string]string{corev1.LabelHostname: node.Labels[corev1.LabelHostname]})).
		WithCapacity(*resource.NewQuantity(o.share, resource.BinarySI)).
		WithMaximumVolumeSize(*resource.NewQuantity(o.largest, resource.BinarySI))
	capacities := a.Client.StorageV1().CSIStorageCapacities(a.Namespace)
	_, err := capacities.Apply(ctx, capacity, metav1.ApplyOptions{FieldManager: pool.Vendor, Force: true})
	if apierrors.IsInvalid(err) {
		// The node's hostname label has changed, but nodeTopology is immutable. Delete the object, and the next round
		// creates it again.
		return errors.Join(err, capacities.Delete(ctx, *capacity.Name, metav1.DeleteOptions{}))
	}
	return err
}

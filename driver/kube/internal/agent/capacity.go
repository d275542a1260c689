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

// withholdTime is long enough for the scheduler to try a pod again, which it does within ten seconds.
const withholdTime = 15 * time.Second

// publisher keeps a CSIStorageCapacity for each class of each node-local pool that takes
// volumes here. The scheduler heeds those whether or not there is a CSI driver.
type publisher struct {
	changed signal

	mutex     sync.Mutex
	published map[string]offer // by class
}

// offer is what the scheduler is told of one class on this node.
type offer struct {
	pool string

	// share is the pool's part of its filesystem's free space, so that pools on one disk add up
	// to that disk. The scheduler goes by largest, the most that one new volume can have.
	share, largest int64
}

func (a *agent) publishSpace(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), a.caches.synced) {
		return
	}
	if a.DaemonSet != nil {
		a.inheritOffers(ctx)
	}
	for refreshed := time.Now(); ctx.Err() == nil; {
		// Somebody may have removed the objects, or relabelled the node.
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

// inheritOffers notes what an earlier agent published for this node, so that the space of a pool that has gone is withdrawn.
func (a *agent) inheritOffers(ctx context.Context) {
	all, err := a.Client.StorageV1().CSIStorageCapacities(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: pool.Label, ResourceVersion: "0"})
	if err != nil {
		return // an older role does not allow it
	}
	a.capacity.mutex.Lock()
	defer a.capacity.mutex.Unlock()
	for _, c := range all.Items {
		if _, known := a.capacity.published[c.StorageClassName]; !known && c.Name == backends.Key(a.Node, c.StorageClassName) {
			a.capacity.published[c.StorageClassName] = offer{}
		}
	}
}

// offers returns what should be published, by class, and the classes of pools that have yet to be measured.
func (a *agent) offers() (offers map[string]offer, undecided []string) {
	open, sharers := map[*provisioner]poolSpace{}, map[string]int64{}
	for _, p := range a.pools {
		if s := p.now(); p.isNodeLocal() && s.checked && p.checkOpen() == nil {
			open[p] = s.space
			sharers[s.space.Device]++
		}
	}
	offers = map[string]offer{}
	for _, class := range allCached[storagev1.StorageClass](a.caches.classes) {
		p := a.poolNamed(class.Provisioner)
		space, isOpen := open[p]
		if p != nil && !p.now().checked {
			undecided = append(undecided, class.Name)
		}
		if !isOpen || p.checkOpenTo(class.Provisioner) != nil {
			continue
		}
		if limit, isWithheld := a.recent.Get("withheld " + class.Name); isWithheld {
			bytes, _ := limit.(int64)
			space.Largest = min(space.Largest, bytes)
		}
		offers[class.Name] = offer{p.pool.Name, wholeMiB(space.Free / sharers[space.Device]), wholeMiB(space.Largest)}
	}
	return offers, undecided
}

func wholeMiB(bytes int64) int64 { return bytes / backends.MiB * backends.MiB }

// withhold hides this node, for a moment, from claims of a class that are this large. The scheduler
// would otherwise choose it again for the claim that it has just handed back.
func (a *agent) withhold(ctx context.Context, class string, size int64) {
	a.recent.Set("withheld "+class, size-1, withholdTime)
	time.AfterFunc(withholdTime+time.Second, a.capacity.changed.send)
	if a.publish(ctx, false) != nil {
		a.capacity.changed.send() // that loop reports the error
	}
}

func (a *agent) publish(ctx context.Context, evenIfUnchanged bool) error {
	a.capacity.mutex.Lock()
	defer a.capacity.mutex.Unlock()
	published := a.capacity.published
	offers, undecided := a.offers()
	ownNode := sync.OnceValues(func() (*corev1.Node, error) { return a.ownNode(ctx) })
	var errs []error
	for class, o := range offers {
		if published[class] == o && !evenIfUnchanged {
			continue
		}
		node, err := ownNode()
		if err != nil {
			return err
		}
		if err := a.apply(ctx, node, class, o); err != nil {
			o, errs = offer{}, append(errs, err)
		}
		published[class] = o
	}
	for class := range maps.Clone(published) {
		if _, isOffered := offers[class]; isOffered || slices.Contains(undecided, class) {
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

func (a *agent) apply(ctx context.Context, node *corev1.Node, class string, o offer) error {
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
		// The node's label has changed, and the topology cannot. The next round makes a new object.
		return errors.Join(err, capacities.Delete(ctx, *capacity.Name, metav1.DeleteOptions{}))
	}
	return err
}

package provisioner

import (
	"context"
	"errors"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	storageapply "k8s.io/client-go/applyconfigurations/storage/v1"
	"k8s.io/klog/v2"

	"stowage/backends"
	"stowage/driver/pool"
)

const (
	// Space is measured this often, and soon after each volume comes or goes.
	measurePeriod = time.Minute
	settleTime    = 2 * time.Second
)

// poolSpace is the driver's df.
type poolSpace struct {
	Total int64 `json:"total"`
	Free  int64 `json:"free"`
}

func (p *provisioner) noteSpaceChanged() {
	select {
	case p.spaceChanged <- struct{}{}:
	default:
	}
}

// publishSpace keeps a CSIStorageCapacity for each class of a node-local pool.
// The scheduler heeds those whether or not there is a CSI driver.
func (p *provisioner) publishSpace(ctx context.Context) {
	published := map[string]int64{} // free bytes, by class
	for ctx.Err() == nil {
		if err := p.publishOnce(ctx, published); err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot publish this node's free space")
			p.noteSpaceChanged()
		}
		sleep(ctx, settleTime, nil)
		if woken := sleep(ctx, measurePeriod, p.spaceChanged); !woken {
			// Somebody may have removed the objects, or relabelled the node.
			for class := range published {
				published[class] = -1
			}
		}
	}
}

func sleep(ctx context.Context, duration time.Duration, wake <-chan struct{}) (woken bool) {
	select {
	case <-wake:
		return true
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return false
}

func (p *provisioner) publishOnce(ctx context.Context, published map[string]int64) error {
	classes, err := p.classLister().List(labels.Everything())
	errs := []error{err}
	gone := maps.Clone(published)
	for _, d := range p.Drivers {
		if !d.isNodeLocal() {
			continue
		}
		space, err := ask[poolSpace](ctx, d, "df", "-o=json") // nothing is free in a pool that cannot be measured
		errs = append(errs, err)
		p.metrics.total.WithLabelValues(d.pool.Name).Set(float64(space.Total))
		p.metrics.free.WithLabelValues(d.pool.Name).Set(float64(space.Free))
		free := space.Free / backends.MiB * backends.MiB
		for _, class := range classes {
			if class.Provisioner != d.Provisioner || !waitsForScheduler(class) {
				continue
			}
			delete(gone, class.Name)
			if last, known := published[class.Name]; known && last == free {
				continue
			}
			if err := p.publish(ctx, d, class.Name, free); err != nil {
				return errors.Join(append(errs, err)...)
			}
			published[class.Name] = free
		}
	}
	for class := range gone {
		err := p.Client.StorageV1().CSIStorageCapacities(p.Namespace).Delete(ctx, backends.Key(p.Node, class), metav1.DeleteOptions{})
		if err == nil || apierrors.IsNotFound(err) {
			delete(published, class)
		}
	}
	return errors.Join(errs...)
}

func (p *provisioner) publish(ctx context.Context, d *Driver, class string, free int64) error {
	node, hostname, err := p.ownNode(ctx)
	if err != nil {
		return err
	}
	capacity := storageapply.CSIStorageCapacity(backends.Key(p.Node, class), p.Namespace).
		WithLabels(map[string]string{pool.Label: d.pool.Name}).
		WithOwnerReferences(metaapply.OwnerReference().WithAPIVersion("v1").WithKind("Node").WithName(node.Name).WithUID(node.UID)).
		WithStorageClassName(class).
		WithNodeTopology(metaapply.LabelSelector().WithMatchLabels(map[string]string{corev1.LabelHostname: hostname})).
		WithCapacity(*resource.NewQuantity(free, resource.BinarySI))
	capacities := p.Client.StorageV1().CSIStorageCapacities(p.Namespace)
	_, err = capacities.Apply(ctx, capacity, metav1.ApplyOptions{FieldManager: pool.Vendor, Force: true})
	if apierrors.IsInvalid(err) {
		// The node's label has changed, and the topology cannot. The next round makes a new object.
		return errors.Join(err, capacities.Delete(ctx, *capacity.Name, metav1.DeleteOptions{}))
	}
	return err
}

package agent

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"
)

// view is one pool's view of a shared informer. It passes only that pool's objects to its controller, and can requeue
// them.
type view struct {
	cache.SharedIndexInformer
	isOurs  func(object any) bool
	handler cache.ResourceEventHandler
}

func (p *provisioner) newViews() (claims, volumes *view) {
	claims = &view{SharedIndexInformer: p.caches.claims, isOurs: func(object any) bool {
		claim, ok := object.(*corev1.PersistentVolumeClaim)
		return ok && p.poolOfClaim(claim) == p
	}}
	volumes = &view{SharedIndexInformer: p.caches.volumes, isOurs: func(object any) bool {
		pv, ok := object.(*corev1.PersistentVolume)
		return ok && p.poolOfVolume(pv) == p
	}}
	for _, v := range []*view{claims, volumes} {
		_, _ = v.AddEventHandler(v.filter(cache.ResourceEventHandlerFuncs{ // it fails only once the informer has stopped
			AddFunc:    func(any) { p.rebind.send() },
			UpdateFunc: func(any, any) { p.rebind.send() },
		}))
	}
	return claims, volumes
}

func (v *view) filter(handler cache.ResourceEventHandler) cache.ResourceEventHandler {
	return cache.FilteringResourceEventHandler{FilterFunc: v.isOurs, Handler: handler}
}

// AddEventHandlerWithResyncPeriod is the method by which a controller subscribes. The view keeps the handler for
// enqueue and resync.
func (v *view) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, _ time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	v.handler = v.filter(handler)
	return v.AddEventHandler(v.handler)
}

// AddIndexers ignores every call but the first. Each pool's controller adds the same index to the shared informer, and
// a duplicate would be an error.
func (v *view) AddIndexers(indexers cache.Indexers) error {
	if len(v.GetIndexer().GetIndexers()) > 0 {
		return nil
	}
	return v.SharedIndexInformer.AddIndexers(indexers)
}

// enqueue makes the controller reconcile one object again, if it still exists.
func (v *view) enqueue(key string) {
	if object, found, _ := v.GetStore().GetByKey(key); found {
		v.handler.OnAdd(object, false)
	}
}

func (v *view) resync() {
	for _, object := range v.GetStore().List() {
		v.handler.OnAdd(object, false)
	}
}

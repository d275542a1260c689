package agent

import (
	"context"
	"encoding/json"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// controlWorkers is how many objects of one kind a pool works on at once.
const controlWorkers = 4

func backOff() workqueue.TypedRateLimiter[string] {
	return workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstRetry, lastRetry)
}

// control runs sync on an informer's objects, and repeats it after a failure, ever less often.
//
// need describes what is left to do for an object, or is empty if nothing is. Only a change in
// that brings the object back early, so a failure that sync writes into its status does not.
func control[Object any](ctx context.Context, p *provisioner, informer cache.SharedIndexInformer, need func(*Object) string, sync func(context.Context, *Object) error) {
	queue := workqueue.NewTypedRateLimitingQueue(backOff())
	context.AfterFunc(ctx, queue.ShutDown)
	needOf := func(object any) string {
		if typed, ok := object.(*Object); ok {
			return need(typed)
		}
		return ""
	}
	add := func(object any) {
		if key, err := cache.MetaNamespaceKeyFunc(object); err == nil {
			queue.Add(key)
		}
	}
	needy := &view{SharedIndexInformer: informer, isOurs: func(object any) bool { return needOf(object) != "" }}
	_, _ = needy.AddEventHandlerWithResyncPeriod(cache.ResourceEventHandlerFuncs{ // it fails only once the informer has stopped
		AddFunc: add,
		UpdateFunc: func(was, now any) {
			if needOf(was) != needOf(now) {
				add(now)
			}
		},
	}, 0)
	p.controlled = append(p.controlled, needy)

	work := func(key string) {
		defer queue.Done(key)
		if object := cached[Object](informer, key); object != nil && need(object) != "" {
			if err := sync(ctx, object); err != nil && !apierrors.IsNotFound(err) {
				queue.AddRateLimited(key)
				return
			}
		}
		queue.Forget(key)
	}
	go func() {
		cache.WaitForCacheSync(ctx.Done(), p.caches.synced)
		for range controlWorkers {
			go func() {
				for key, isOver := queue.Get(); !isOver && ctx.Err() == nil; key, isOver = queue.Get() {
					work(key)
				}
			}()
		}
	}()
}

// actsFor reports whether this is the one agent to work on something of the pool's, which in a node-local pool is on node.
func (p *provisioner) actsFor(node string) bool {
	if p.isNodeLocal() {
		return node == p.Node
	}
	return p.leading.Load()
}

// fields is an object in a merge patch. A field that is nil is removed.
type fields map[string]any

func (f fields) json() []byte {
	text, _ := json.Marshal(f) // it holds only values of the API's own types
	return text
}

package agent

import (
	"context"
	"encoding/json"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// queueWorkers is how many objects of one kind a pool reconciles concurrently.
const queueWorkers = 4

func backOff() workqueue.TypedRateLimiter[string] {
	return workqueue.NewTypedItemExponentialFailureRateLimiter[string](minRetryDelay, maxRetryDelay)
}

// startController runs sync on an informer's objects through a work queue, and retries a failure with exponential
// backoff.
//
// pending describes the work that remains for an object, and is empty if there is none. An update requeues the object
// only if that description changes, so an error that sync writes into the status does not defeat the backoff.
func startController[Object any](ctx context.Context, p *provisioner, informer cache.SharedIndexInformer, pending func(*Object) string, sync func(context.Context, *Object) error) {
	queue := workqueue.NewTypedRateLimitingQueue(backOff())
	context.AfterFunc(ctx, queue.ShutDown)
	pendingOf := func(object any) string {
		if typed, ok := object.(*Object); ok {
			return pending(typed)
		}
		return ""
	}
	add := func(object any) {
		if key, err := cache.MetaNamespaceKeyFunc(object); err == nil {
			queue.Add(key)
		}
	}
	pendingView := &view{SharedIndexInformer: informer, isOurs: func(object any) bool { return pendingOf(object) != "" }}
	_, _ = pendingView.AddEventHandlerWithResyncPeriod(cache.ResourceEventHandlerFuncs{ // it fails only once the informer has stopped
		AddFunc: add,
		UpdateFunc: func(was, now any) {
			if pendingOf(was) != pendingOf(now) {
				add(now)
			}
		},
	}, 0)
	p.csiViews = append(p.csiViews, pendingView)

	work := func(key string) {
		defer queue.Done(key)
		if object := cached[Object](informer, key); object != nil && pending(object) != "" {
			if err := sync(ctx, object); err != nil && !apierrors.IsNotFound(err) {
				queue.AddRateLimited(key)
				return
			}
		}
		queue.Forget(key)
	}
	go func() {
		cache.WaitForCacheSync(ctx.Done(), p.caches.synced)
		for range queueWorkers {
			go func() {
				for key, isOver := queue.Get(); !isOver && ctx.Err() == nil; key, isOver = queue.Get() {
					work(key)
				}
			}()
		}
	}()
}

// isResponsibleFor reports whether this agent should reconcile an object of the pool. In a node-local pool that is the
// agent on the given node. In a shared pool it is the leader.
func (p *provisioner) isResponsibleFor(node string) bool {
	if p.isNodeLocal() {
		return node == p.Node
	}
	return p.leading.Load()
}

// fields is a JSON object in a merge patch. A nil value removes its field.
type fields map[string]any

func (f fields) json() []byte {
	text, _ := json.Marshal(f) // it holds only API types, which always marshal
	return text
}

package provisioner

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
)

const housekeepingPeriod = 5 * time.Minute

// listedVolume is a row of the driver's ls.
type listedVolume struct {
	Name  string `json:"name"`
	Claim string `json:"claim"`
}

// keepHouse does all that is periodic. None of it is in the way of a claim.
func (p *provisioner) keepHouse(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), p.caches.synced) {
		return
	}
	releaseStartUpPages()
	go p.publishSpace(ctx)
	events := record.NewBroadcaster(record.WithContext(ctx))
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: p.Client.CoreV1().Events("")})
	recorder := events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "stowage", Host: p.Node})
	// As the kubelet names a node, which is what `kubectl describe node` looks for.
	node := &corev1.ObjectReference{Kind: "Node", Name: p.Node, UID: types.UID(p.Node)}
	warn := func(reason, message string) {
		klog.Warning(message)
		recorder.Event(node, corev1.EventTypeWarning, reason, message)
	}

	for {
		for _, d := range p.Drivers {
			if d.pool == nil {
				continue
			}
			if err := p.tidy(ctx, d, warn); err != nil && ctx.Err() == nil {
				p.metrics.failures.WithLabelValues(d.pool.Name).Inc()
				warn("HousekeepingFailed", err.Error())
			}
		}
		debug.FreeOSMemory()
		select {
		case <-ctx.Done():
			return
		case <-time.After(housekeepingPeriod):
		}
		p.tooLarge.clear()
		p.caches.claims.replay()
		p.caches.volumes.replay()
	}
}

func (p *provisioner) tidy(ctx context.Context, d *Driver, warn func(reason, message string)) error {
	var upkeepErr error
	if d.Upkeep != nil {
		upkeepErr = d.Upkeep(ctx)
	}
	_, gcErr := ask[json.RawMessage](ctx, d, "gc", "-o=json")
	if !d.isNodeLocal() && !p.leading.Load() {
		return errors.Join(upkeepErr, gcErr)
	}
	return errors.Join(upkeepErr, gcErr, p.reportOrphans(ctx, d, warn))
}

// reportOrphans looks twice, since a volume that is coming or going looks like one for a moment.
func (p *provisioner) reportOrphans(ctx context.Context, d *Driver, warn func(reason, message string)) error {
	look := func() (orphans []listedVolume, err error) {
		volumes, err := ask[[]listedVolume](ctx, d, "ls", "--quick", "-o=json")
		p.metrics.volumes.WithLabelValues(d.pool.Name).Set(float64(len(volumes)))
		return slices.DeleteFunc(volumes, func(v listedVolume) bool { return !p.isOrphan(v) }), err
	}
	orphans, err := look()
	if len(orphans) > 0 {
		sleep(ctx, settleTime, nil)
		var again []listedVolume
		again, err = look()
		orphans = slices.DeleteFunc(orphans, func(v listedVolume) bool { return !slices.Contains(again, v) })
	}
	p.metrics.orphans.WithLabelValues(d.pool.Name).Set(float64(len(orphans)))
	for _, v := range orphans {
		warn("OrphanedVolume", fmt.Sprintf("volume %s, made for claim %s, has no PersistentVolume; it is kept until you run `stowage --pool %s rm %[1]s` on node %[4]s",
			v.Name, v.Claim, d.pool.Name, p.Node))
	}
	return err
}

// isOrphan is true of a volume that was made for a claim, and that nothing in
// the cluster leads to. It may hold data, so it is only ever reported.
func (p *provisioner) isOrphan(v listedVolume) bool {
	if _, hasPV, _ := p.caches.volumes.GetStore().GetByKey(v.Name); v.Claim == "" || hasPV {
		return false
	}
	object, _, _ := p.caches.claims.GetStore().GetByKey(v.Claim)
	claim, _ := object.(*corev1.PersistentVolumeClaim)
	awaited := claim != nil && strings.Contains(v.Name, string(claim.UID)) && p.driverOfClaim(claim) != nil
	return !awaited
}

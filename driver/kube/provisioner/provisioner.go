// Package provisioner makes and removes PersistentVolumes for FlexVolume
// drivers. It reaches storage only by executing them.
package provisioner

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"
)

const (
	workers    = 4
	firstRetry = 500 * time.Millisecond
	lastRetry  = 5 * time.Minute
)

// Config is what a provisioner serves.
type Config struct {
	Client  kubernetes.Interface
	Drivers []*Driver

	// Node is the one that this process runs on. Only node-local pools need it.
	Node string

	// Namespace holds the lease and the published free space.
	Namespace string

	// Lease names the election for drivers that are not node-local. If it is
	// empty, this process must be their only provisioner.
	Lease string

	// Listen, if set, is the address for health checks and metrics.
	Listen string
}

// provisioner is what the library's controller calls. One serves every driver,
// so that the cluster's claims are watched once.
type provisioner struct {
	Config
	caches  caches
	metrics poolMetrics
	leading atomic.Bool

	// spaceChanged asks for the free space to be published again.
	spaceChanged  chan struct{}
	tooLarge      claimSet
	refusedClones refusals
}

// Run serves until ctx ends.
func Run(ctx context.Context, c Config) error {
	p := &provisioner{Config: c, metrics: newMetrics(), spaceChanged: make(chan struct{}, 1)}
	var names []string
	for _, d := range c.Drivers {
		if err := d.identify(ctx); err != nil {
			return err
		}
		names = append(names, d.Provisioner)
	}
	p.caches = p.newCaches()
	backOff := func() workqueue.TypedRateLimiter[string] {
		return workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstRetry, lastRetry)
	}
	library := controller.NewProvisionController(ctx, c.Client, names[0], p,
		controller.AdditionalProvisionerNames(names[1:]),
		controller.ClaimsInformer(p.caches.claims),
		controller.VolumesInformer(p.caches.volumes),
		controller.ClassesInformer(p.caches.classes),
		controller.VolumeName(p.volumeName),
		controller.MetricsInstance(p.metrics.operations),
		controller.Threadiness(workers),
		controller.RateLimiter(backOff()),
		controller.FailedProvisionThreshold(0),
		controller.FailedDeleteThreshold(0),
		// Otherwise, after a few failures to save a PV it deletes the volume,
		// though one of those attempts may have gone through.
		controller.CreateProvisionedPVLimiter(backOff()),
		// With it, a PV that is deleted before its claim still has its volume
		// removed. It needs a right that other drivers' roles do not give.
		controller.AddFinalizer(c.Drivers[0].pool != nil),
		// The library's own election would stop node-local pools too, and exits when it is lost.
		controller.LeaderElection(false),
	)
	if err := p.serveHTTP(ctx); err != nil {
		return err
	}
	p.caches.start(ctx)
	go p.keepHouse(ctx)
	var election sync.WaitGroup
	if slices.ContainsFunc(c.Drivers, func(d *Driver) bool { return !d.isNodeLocal() }) {
		election.Go(func() { p.standForElection(ctx) })
	}
	library.Run(ctx)
	election.Wait() // for the lease to be handed back
	return nil
}

func (p *provisioner) driverNamed(provisioner string) *Driver {
	if i := slices.IndexFunc(p.Drivers, func(d *Driver) bool { return d.Provisioner == provisioner }); i >= 0 {
		return p.Drivers[i]
	}
	return nil
}

// volumeName has a dot for Stowage, which proves to the driver that a PV, and
// not a pod's author, named the volume.
func (p *provisioner) volumeName(claim *corev1.PersistentVolumeClaim) string {
	if d := p.driverOfClaim(claim); d != nil && d.pool != nil {
		return fmt.Sprintf("pvc-%s.%s", claim.UID, d.pool.Name)
	}
	return fmt.Sprintf("pvc-%s", claim.UID)
}

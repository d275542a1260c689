// Package agent is the long-running part of Stowage. It makes and removes
// PersistentVolumes and, in the DaemonSet, installs each pool's driver on its
// node, and serves the CSI driver of a pool that has one. It reaches storage
// only by executing a driver.
//
// Each pool has its own workers and its own loops, so that one which fails or
// hangs holds up no other. They share the caches of the cluster's objects.
package agent

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"

	"stowage/backends"
	"stowage/driver/internal/resident"
	"stowage/driver/pool"
)

// Config is what a process serves: Drivers that are installed already, or the pools of a DaemonSet.
type Config struct {
	// Client is nil on a node that gives its pods no API server. NoClient then says why.
	Client   kubernetes.Interface
	NoClient error

	// Dynamic is for the snapshot API. Only a DaemonSet that has a Client needs it.
	Dynamic dynamic.Interface

	Drivers   []Driver
	DaemonSet *DaemonSet

	// Node is the one that this process runs on. Only node-local pools need it.
	Node string

	// Namespace holds the leases and the published free space.
	Namespace string

	// Lease names the election for Drivers that are not node-local. If it is
	// empty, this process must be their only provisioner.
	Lease string

	// Listen, if set, is the address for health checks and metrics.
	Listen string
}

type agent struct {
	Config
	pools    []*provisioner
	caches   caches
	metrics  metricSet
	capacity publisher
	problems problems

	// recorder is nil if Client is.
	recorder record.EventRecorder

	// node is nil until the API server has first answered.
	node atomic.Pointer[corev1.Node]

	// recent holds what is not to be said or tried again for a while.
	recent *utilcache.Expiring

	ready         atomic.Bool
	statusChanged signal
}

func newAgent(c Config) *agent {
	a := &agent{Config: c, metrics: newMetrics(), recent: utilcache.NewExpiring(), statusChanged: newSignal()}
	a.capacity.changed, a.capacity.published = newSignal(), map[string]offer{}
	a.problems.byCheck = map[string]backends.Finding{}
	return a
}

// Run serves until ctx ends, or until a DaemonSet's pools have changed and its container should start afresh.
func Run(ctx context.Context, c Config) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	a := newAgent(c)
	if err := a.addPools(ctx); err != nil {
		return err
	}
	if a.Client != nil {
		a.recorder = newRecorder(ctx, a.Client, a.Node)
	}
	if err := a.serveHTTP(ctx); err != nil {
		return err
	}
	var leaving sync.WaitGroup
	if a.Client != nil {
		a.joinCluster(ctx, &leaving)
	}
	if a.DaemonSet != nil {
		go a.watchNode(ctx)
		go a.keepStatus(ctx)
		go a.watchPoolDir(ctx, stop)
	}
	for _, p := range a.pools {
		if p.isStowage() {
			go p.watch(ctx)
			go p.keepHouse(ctx)
		}
		if p.csi {
			leaving.Go(func() { p.serveCSI(ctx) })
		}
	}
	a.becomeReady(ctx)
	if a.DaemonSet != nil {
		go a.keepBackups(ctx)
	}
	<-ctx.Done()
	leaving.Wait() // for the leases to be handed back, and the sockets removed
	return nil
}

func (a *agent) addPools(ctx context.Context) error {
	for _, d := range a.Drivers {
		p := a.addPool(d)
		if err := p.identify(ctx); err != nil {
			return err
		}
	}
	if a.DaemonSet == nil {
		return nil
	}
	return a.addDaemonSetPools()
}

// joinCluster starts all that needs the API server. None of it waits for an answer here.
func (a *agent) joinCluster(ctx context.Context, elections *sync.WaitGroup) {
	a.caches = a.newCaches()
	for _, p := range a.pools {
		go p.newController(ctx).Run(ctx)
		if a.DaemonSet != nil {
			p.markClaimsBound(ctx)
		}
		if p.csi {
			p.startCSIControllers(ctx)
		}
	}
	a.caches.start(ctx)
	for _, p := range a.pools {
		if p.isStowage() {
			go p.keepBindings(ctx)
		}
	}
	a.holdElections(ctx, elections)
	go a.publishSpace(ctx)
}

// becomeReady waits for each pool's first attempt, and for the caches. In the DaemonSet
// it does not wait long: a stuck pool or an absent API server must not stop a rollout.
func (a *agent) becomeReady(ctx context.Context) {
	const patience = 15 * time.Second
	waiting := ctx
	if a.DaemonSet != nil {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	cache.WaitForCacheSync(waiting.Done(), func() bool {
		isStarting := slices.ContainsFunc(a.pools, func(p *provisioner) bool { return p.installer != nil && !p.now().checked })
		return !isStarting && (a.Client == nil || a.caches.synced())
	})
	resident.ReleaseStartUpPages(unix.MADV_PAGEOUT)
	// The start-up probe runs this program too, and reads those pages back in. So they are given back once
	// more when it has ended, and from then on the kernel reads only the page that is needed, without its neighbours.
	const afterProbes = 10 * time.Second
	time.AfterFunc(afterProbes, func() {
		resident.ReleaseStartUpPages(unix.MADV_RANDOM)
		resident.ReleaseStartUpPages(unix.MADV_PAGEOUT)
	})
	a.ready.Store(true)
	a.statusChanged.send()
}

// poolNamed knows a DaemonSet's pool by the name of its CSI driver too. That holds even
// once CSI has been turned off, so that the PVs which remain are still backed up and deleted.
func (a *agent) poolNamed(provisionerName string) *provisioner {
	for _, p := range a.pools {
		if p.Provisioner == provisionerName || p.installer != nil && pool.CSIDriver(p.pool.Name) == provisionerName {
			return p
		}
	}
	return nil
}

// isFirstIn reports whether key has not been seen for a period, and starts a new one if so.
func (a *agent) isFirstIn(period time.Duration, key string) bool {
	if a.isRecent(key) {
		return false
	}
	a.recent.Set(key, nil, period)
	return true
}

// hasLasted reports whether key has been seen for this long, with no break as long as a minute.
func (a *agent) hasLasted(duration time.Duration, key string) bool {
	value, _ := a.recent.Get(key)
	since, isKnown := value.(time.Time)
	if !isKnown {
		since = time.Now()
	}
	a.recent.Set(key, since, time.Minute)
	return time.Since(since) >= duration
}

func (a *agent) isRecent(key string) bool {
	_, found := a.recent.Get(key)
	return found
}

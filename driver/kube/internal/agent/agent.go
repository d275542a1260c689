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

// Config says what a process serves: either Drivers that are already installed, or the pools of a DaemonSet.
type Config struct {
	// Client is nil on a node whose pods have no access to the API server. NoClient then holds the reason.
	Client   kubernetes.Interface
	NoClient error

	// Dynamic is the client for the VolumeSnapshot API. It is needed only if both DaemonSet and Client are set.
	Dynamic dynamic.Interface

	Drivers   []Driver
	DaemonSet *DaemonSet

	// Node is the name of the node that this process runs on. Only node-local pools need it.
	Node string

	// Namespace holds the Leases and the CSIStorageCapacity objects.
	Namespace string

	// Lease names the Lease that elects a provisioner for those Drivers that are not node-local. If it is empty there
	// is no election, and this process must be their only provisioner.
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

	// node is the latest copy of this process's Node. It is nil until the API server has first answered.
	node atomic.Pointer[corev1.Node]

	// recent is a set of expiring keys. It rate-limits repeated events and retries.
	recent *utilcache.Expiring

	ready         atomic.Bool
	statusChanged signal
}

func newAgent(c Config) *agent {
	a := &agent{Config: c, metrics: newMetrics(), recent: utilcache.NewExpiring(), statusChanged: newSignal()}
	a.capacity.changed, a.capacity.published = newSignal(), map[string]classCapacity{}
	a.problems.byCheck = map[string]backends.Finding{}
	return a
}

// Run serves the pools until ctx ends. In a DaemonSet it also returns when the pools' configuration has changed, so
// that the container restarts with the new one.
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
	var shutdown sync.WaitGroup
	if a.Client != nil {
		a.startControllers(ctx, &shutdown)
	}
	if a.DaemonSet != nil {
		go a.pollNode(ctx)
		go a.writeStatusLoop(ctx)
		go a.watchPoolDir(ctx, stop)
	}
	for _, p := range a.pools {
		if p.isStowage() {
			go p.monitor(ctx)
			go p.runHousekeeping(ctx)
		}
		if p.csi {
			shutdown.Go(func() { p.serveCSI(ctx) })
		}
	}
	a.becomeReady(ctx)
	if a.DaemonSet != nil {
		go a.runBackups(ctx)
	}
	<-ctx.Done()
	shutdown.Wait() // until the leases are released and the CSI sockets removed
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

// startControllers starts everything that needs the API server. It does not block if the server is unreachable.
func (a *agent) startControllers(ctx context.Context, elections *sync.WaitGroup) {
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
			go p.reconcileBoundVolumes(ctx)
		}
	}
	a.startElections(ctx, elections)
	go a.publishCapacity(ctx)
}

// becomeReady marks the agent ready once every pool has had its first installation attempt and the informers have
// synced. In the DaemonSet the wait has a timeout, because a stuck pool or an unreachable API server must not stall a
// rollout.
func (a *agent) becomeReady(ctx context.Context) {
	const timeout = 15 * time.Second
	waiting := ctx
	if a.DaemonSet != nil {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	cache.WaitForCacheSync(waiting.Done(), func() bool {
		isStarting := slices.ContainsFunc(a.pools, func(p *provisioner) bool { return p.installer != nil && !p.currentState().checked })
		return !isStarting && (a.Client == nil || a.caches.synced())
	})
	resident.ReleaseStartUpPages(unix.MADV_PAGEOUT)
	// The startup probe executes this same binary, which pages its start-up code back in. So release those pages again
	// once the probes have ended. MADV_RANDOM turns off readahead, so that a later page fault brings in only the page
	// that is needed.
	const afterProbes = 10 * time.Second
	time.AfterFunc(afterProbes, func() {
		resident.ReleaseStartUpPages(unix.MADV_RANDOM)
		resident.ReleaseStartUpPages(unix.MADV_PAGEOUT)
	})
	a.ready.Store(true)
	a.statusChanged.send()
}

// poolNamed returns the pool that has the given provisioner name, or nil. A DaemonSet's pool also matches its CSI
// driver's name, even after CSI has been turned off, so that its remaining CSI PVs are still backed up and deleted.
func (a *agent) poolNamed(provisionerName string) *provisioner {
	for _, p := range a.pools {
		if p.Provisioner == provisionerName || p.installer != nil && pool.CSIDriver(p.pool.Name) == provisionerName {
			return p
		}
	}
	return nil
}

// oncePer reports true at most once per period for each key.
func (a *agent) oncePer(period time.Duration, key string) bool {
	if a.isRecent(key) {
		return false
	}
	a.recent.Set(key, nil, period)
	return true
}

// hasLasted reports whether the condition named by key has been observed for duration. Each call counts as an
// observation, and a minute without one restarts the clock.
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

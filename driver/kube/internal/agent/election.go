package agent

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/driver/flex"
	"stowage/driver/pool"
)

// startElections starts the leader elections: for the provisioner of each shared pool and, in the DaemonSet, for the
// agent that runs reportStalled. In the DaemonSet each pool has its own Lease, because a node may have one pool but not
// another.
func (a *agent) startElections(ctx context.Context, elections *sync.WaitGroup) {
	shared := slices.DeleteFunc(slices.Clone(a.pools), func(p *provisioner) bool { return !p.isShared() })
	if a.DaemonSet == nil {
		if len(shared) > 0 {
			elections.Go(func() { a.campaign(ctx, a.Lease, func(term context.Context) { lead(term, shared...) }) })
		}
		return
	}
	for _, p := range shared {
		elections.Go(func() { p.campaignWhileAvailable(ctx) })
	}
	elections.Go(func() { a.campaign(ctx, pool.Vendor, a.reportStalled) })
}

// lead marks this agent as the leader of the pools until term ends.
func lead(term context.Context, pools ...*provisioner) {
	for _, p := range pools {
		p.leading.Store(true)
		defer p.leading.Store(false)
		p.resync()
		p.housekeepNow.send()
	}
	<-term.Done()
}

// campaignWhileAvailable takes part in the pool's election only while this node can serve the pool.
func (p *provisioner) campaignWhileAvailable(ctx context.Context) {
	await := func(ctx context.Context, open bool) {
		for ctx.Err() == nil && (p.checkAvailable() == nil) != open {
			sleep(ctx, time.Second, nil)
		}
	}
	for await(ctx, true); ctx.Err() == nil; await(ctx, true) {
		candidacy, withdraw := context.WithCancel(ctx)
		go func() {
			await(candidacy, false)
			withdraw()
		}()
		p.campaign(candidacy, p.Provisioner, func(term context.Context) {
			go p.resignIfUnreachable(term, withdraw)
			lead(term, p)
		})
		if p.checkAvailable() == nil {
			sleep(ctx, retryPeriod, nil) // this agent has resigned; give the others time to take the Lease
		}
	}
}

// resignIfUnreachable gives up the leadership if this node cannot reach the pool's storage. It checks at the start of a
// term, periodically, and after each failed call. Only the leader checks, so that the storage servers are not polled by
// every node.
func (p *provisioner) resignIfUnreachable(term context.Context, resign func()) {
	for hasFailed := false; term.Err() == nil; hasFailed = sleep(term, housekeepingPeriod, p.callFailed) {
		if err := p.checkReachable(term, hasFailed); err != nil && term.Err() == nil {
			p.warnNode("PoolUnreachable", p.forKubectl(fmt.Sprintf("this node cannot reach pool %q, and leaves it to another node: %v", p.pool.Name, err)))
			resign()
			return
		}
		sleep(term, settleTime, nil)
	}
}

// checkReachable looks up a volume that does not exist. That gives Unavailable on a node that cannot reach the server
// or lacks the tools. A credentials error counts only after a real call has failed, because a pool whose PVs carry
// their own Secrets needs no credentials.
func (p *provisioner) checkReachable(ctx context.Context, hasFailed bool) error {
	reply, err := runDriver[flex.Reply](ctx, p, "describe", "-o=json", "--", "absent.stowage")
	if reply.Code == flex.Unavailable || hasFailed && (reply.Code == flex.Denied || reply.Code == flex.Internal) {
		return err
	}
	return nil
}

// campaign runs work whenever this process holds the Lease, or at once if lease is empty. After losing the Lease it
// campaigns again instead of exiting: the calls are idempotent, so two overlapping leaders do no harm.
func (a *agent) campaign(ctx context.Context, lease string, work func(term context.Context)) {
	if lease == "" {
		work(ctx)
		return
	}
	lock := &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: a.Namespace, Name: lease},
		Client:     a.Client.CoordinationV1(),
		LockConfig: resourcelock.ResourceLockConfig{Identity: a.Node + "_" + rand.Text()},
	}
	for ctx.Err() == nil {
		leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
			Lock: lock, ReleaseOnCancel: true,
			LeaseDuration: controller.DefaultLeaseDuration, RenewDeadline: controller.DefaultRenewDeadline, RetryPeriod: controller.DefaultRetryPeriod,
			Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: work, OnStoppedLeading: func() {}},
		})
	}
}

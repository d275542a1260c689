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

// holdElections chooses who provisions each shared pool, and who explains why claims wait.
// In the DaemonSet each pool has its own lease, since a node may have one pool and not another.
func (a *agent) holdElections(ctx context.Context, elections *sync.WaitGroup) {
	shared := slices.DeleteFunc(slices.Clone(a.pools), func(p *provisioner) bool { return !p.isShared() })
	if a.DaemonSet == nil {
		if len(shared) > 0 {
			elections.Go(func() { a.stand(ctx, a.Lease, func(term context.Context) { lead(term, shared...) }) })
		}
		return
	}
	for _, p := range shared {
		elections.Go(func() { p.standWhileOpen(ctx) })
	}
	elections.Go(func() { a.stand(ctx, pool.Vendor, a.explainWaiting) })
}

func lead(term context.Context, pools ...*provisioner) {
	for _, p := range pools {
		p.leading.Store(true)
		defer p.leading.Store(false)
		p.replay()
		p.tidy.send()
	}
	<-term.Done()
}

// standWhileOpen leaves a pool to the other nodes while this one cannot serve it.
func (p *provisioner) standWhileOpen(ctx context.Context) {
	await := func(ctx context.Context, open bool) {
		for ctx.Err() == nil && (p.checkOpen() == nil) != open {
			sleep(ctx, time.Second, nil)
		}
	}
	for await(ctx, true); ctx.Err() == nil; await(ctx, true) {
		candidacy, withdraw := context.WithCancel(ctx)
		go func() {
			await(candidacy, false)
			withdraw()
		}()
		p.stand(candidacy, p.Provisioner, func(term context.Context) {
			go p.resignIfCutOff(term, withdraw)
			lead(term, p)
		})
		if p.checkOpen() == nil {
			sleep(ctx, retryPeriod, nil) // it has resigned, and the others need time to take the lease
		}
	}
}

// resignIfCutOff tries the storage as a term begins, now and then, and after each call that fails.
// Only the leader does, so that the servers are not asked by every node.
func (p *provisioner) resignIfCutOff(term context.Context, resign func()) {
	for hasFailed := false; term.Err() == nil; hasFailed = sleep(term, housekeepingPeriod, p.callFailed) {
		if err := p.checkReaches(term, hasFailed); err != nil && term.Err() == nil {
			p.warnNode("PoolUnreachable", p.advise(fmt.Sprintf("this node cannot reach pool %q, and leaves it to another node: %v", p.pool.Name, err)))
			resign()
			return
		}
		sleep(term, settleTime, nil)
	}
}

// checkReaches looks for a volume that is not there, which fails on a node that lacks the server or the tools.
// Credentials count only once a call has failed, since a pool whose PVs bring their own needs none.
func (p *provisioner) checkReaches(ctx context.Context, hasFailed bool) error {
	reply, err := ask[flex.Reply](ctx, p, "describe", "-o=json", "--", "absent.stowage")
	if reply.Code == flex.Unavailable || hasFailed && (reply.Code == flex.Denied || reply.Code == flex.Internal) {
		return err
	}
	return nil
}

// stand runs work whenever this process holds the lease, or at once if that is empty.
// Two leaders would only repeat each other's calls, so losing it is no reason to exit.
func (a *agent) stand(ctx context.Context, lease string, work func(term context.Context)) {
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

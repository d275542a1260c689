package provisioner

import (
	"context"
	"crypto/rand"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"
)

// standForElection keeps p.leading true while this process holds the lease. Two
// leaders at once would only repeat each other's calls, so losing it is no
// reason to exit.
func (p *provisioner) standForElection(ctx context.Context) {
	lead := func(term context.Context) {
		p.leading.Store(true)
		p.caches.claims.replay()
		p.caches.volumes.replay()
		<-term.Done()
		p.leading.Store(false)
	}
	if p.Lease == "" {
		lead(ctx)
		return
	}
	lock := &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Lease},
		Client:     p.Client.CoordinationV1(),
		LockConfig: resourcelock.ResourceLockConfig{Identity: p.Node + "_" + rand.Text()},
	}
	for ctx.Err() == nil {
		leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
			Lock: lock, ReleaseOnCancel: true,
			LeaseDuration: controller.DefaultLeaseDuration, RenewDeadline: controller.DefaultRenewDeadline, RetryPeriod: controller.DefaultRetryPeriod,
			Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: lead, OnStoppedLeading: func() {}},
		})
	}
}

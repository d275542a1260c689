package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/pool"
)

const (
	// Clones may be slow, so they never have all of a pool's workers.
	workers      = 8
	cloneWorkers = 4

	firstRetry = 500 * time.Millisecond
	lastRetry  = 5 * time.Minute
)

// provisioner serves one pool, or one driver that is not Stowage. The library's controller calls it.
type provisioner struct {
	*agent
	Driver

	// pool is nil for a driver that is not Stowage. Its Reach is empty if its file cannot be read.
	pool  *flex.Pool
	nodes pool.Labels

	// installer is nil for a driver that was installed by other means.
	installer *installer

	// csi is set if the pool has a CSI driver, and attaches if Kubernetes asks that to attach each volume.
	csi, attaches bool

	// controlled are the objects of its CSI controllers.
	controlled []*view

	claims, volumes *view
	leading         atomic.Bool
	clones          atomic.Int32
	refusedClones   refusals

	// Each of these wakes one of the pool's loops.
	recheck, tidy, rebind, reregister, callFailed signal

	mutex sync.Mutex
	state state
}

// state is how a pool stands on this node.
type state struct {
	// checked is set once the first attempt to install and measure the pool has ended.
	checked bool

	// chosen is set if the node has the pool's labels.
	chosen bool

	// executable is empty while the node has no driver for the pool.
	executable string

	// installErr and diskErr each keep the pool from taking new volumes.
	installErr, diskErr error

	space poolSpace

	// hasFault is set if the last run of doctor found one.
	hasFault bool

	// controller is the pool's CSI service, once the node has had its driver.
	controller spec.ControllerServer

	// registrationErr is why the kubelet does not have the CSI driver.
	registrationErr error
}

// isPresent reports whether the node has the pool, or ought to.
func (s state) isPresent() bool { return s.chosen || s.executable != "" }

func (s state) problem() error {
	if s.installErr != nil {
		return s.installErr
	}
	return s.diskErr
}

func (a *agent) addPool(d Driver) *provisioner {
	p := &provisioner{agent: a, Driver: d, recheck: newSignal(), tidy: newSignal(), rebind: newSignal(), reregister: newSignal(), callFailed: newSignal()}
	p.state = state{chosen: d.Executable != "", executable: d.Executable}
	a.pools = append(a.pools, p)
	return p
}

func (p *provisioner) now() state {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.state
}

func (p *provisioner) update(change func(*state)) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	change(&p.state)
	if p.isStowage() {
		p.metrics.show(p.pool, p.state)
	}
}

func (p *provisioner) isStowage() bool   { return p.pool != nil }
func (p *provisioner) isNodeLocal() bool { return p.isStowage() && p.pool.Reach == backends.OwnNode }

// isShared is false too for a pool whose file cannot be read.
func (p *provisioner) isShared() bool {
	return !p.isStowage() || p.pool.Reach != "" && !p.isNodeLocal()
}

// checkOpen says why this node makes no volumes in the pool now, if it does not.
func (p *provisioner) checkOpen() error {
	switch s := p.now(); {
	case s.problem() != nil:
		return fmt.Errorf("pool %q is unavailable on node %s: %w", p.pool.Name, p.Node, s.problem())
	case p.installer != nil && !s.checked:
		return errStarting
	case !s.chosen:
		return fmt.Errorf("node %s lacks the labels %s, which pool %q lists under nodes", p.Node, labelText(p.nodes), p.pool.Name)
	}
	return nil
}

// checkOpenTo is checkOpen for a node-local pool's provisioner, whose kind of PV this node's kubelet must be able to mount.
func (p *provisioner) checkOpenTo(provisionerName string) error {
	switch err, s := p.checkOpen(), p.now(); {
	case err != nil || !p.isNodeLocal():
		return err
	case isCSI(provisionerName):
		return cmp.Or(p.checkCSI(provisionerName), s.registrationErr)
	case IsCSIOnly(s.executable):
		return fmt.Errorf("node %s has no plugin directory for FlexVolume; use the class %s", p.Node, pool.CSIClass(p.pool.Name))
	}
	return nil
}

func (p *provisioner) checkCSI(provisionerName string) error {
	if p.installer != nil && isCSI(provisionerName) && !p.csi {
		return fmt.Errorf("pool %q has no CSI driver; give it `csi: true`, or use the class %s", p.pool.Name, p.Provisioner)
	}
	return nil
}

func isCSI(provisionerName string) bool {
	s, _ := pvsource.OfProvisioner(provisionerName)
	return s.CSI
}

// SupportsBlock implements controller.BlockProvisioner. A claim that cannot have a device then gets a reason that says what to do.
func (p *provisioner) SupportsBlock(context.Context) bool { return p.csi }

var errStarting = errors.New("the agent has not yet installed the pool")

func (p *provisioner) newController(ctx context.Context) *controller.ProvisionController {
	var otherNames []string
	if p.installer != nil {
		otherNames = append(otherNames, pool.CSIDriver(p.pool.Name))
	}
	p.claims, p.volumes = p.newViews()
	return controller.NewProvisionController(ctx, reportingClient{p.Client, p.agent}, p.Provisioner, p,
		controller.AdditionalProvisionerNames(otherNames),
		controller.ClaimsInformer(p.claims),
		controller.VolumesInformer(p.volumes),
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
		controller.AddFinalizer(p.isStowage()),
		// The library's own election would stop node-local pools too, and exits when it is lost.
		controller.LeaderElection(false),
	)
}

// replay offers the pool's claims and volumes to the controller again, when what this process may do with them has changed.
func (p *provisioner) replay() {
	if p.Client != nil {
		p.claims.replay()
		p.volumes.replay()
		p.rebind.send()
		for _, v := range p.controlled {
			v.replay()
		}
	}
}

// volumeName has a dot for Stowage, which proves to the driver that a PV, and
// not a pod's author, named the volume.
func (p *provisioner) volumeName(claim *corev1.PersistentVolumeClaim) string {
	if p.isStowage() {
		return fmt.Sprintf("pvc-%s.%s", claim.UID, p.pool.Name)
	}
	return fmt.Sprintf("pvc-%s", claim.UID)
}

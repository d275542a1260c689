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
	// cloneWorkers is less than workers, so that slow clones never occupy all of a pool's workers.
	workers      = 8
	cloneWorkers = 4

	minRetryDelay = 500 * time.Millisecond
	maxRetryDelay = 5 * time.Minute
)

// provisioner serves one Stowage pool, or one other FlexVolume driver. It implements the interfaces that the controller
// of sig-storage-lib-external-provisioner calls.
type provisioner struct {
	*agent
	Driver

	// pool is nil for a driver other than Stowage. Its Reach is empty if the pool's file cannot be loaded.
	pool  *flex.Pool
	nodes pool.Labels

	// installer is nil if the driver was installed by something other than this agent.
	installer *installer

	// csi is set if the pool has a CSI driver. attaches is set if that driver also handles VolumeAttachments.
	csi, attaches bool

	// csiViews are the informer views of the pool's CSI controllers, kept for resync.
	csiViews []*view

	claims, volumes *view
	leading         atomic.Bool
	clones          atomic.Int32
	refusedClones   refusals

	// Each signal wakes one of the pool's loops. In order: monitor, runHousekeeping, reconcileBoundVolumes, serveCSI
	// and resignIfUnreachable.
	recheck, housekeepNow, rebind, reregister, callFailed signal

	mutex sync.Mutex
	state state
}

// state is a pool's current status on this node.
type state struct {
	// checked is set once the first attempt to install and measure the pool has finished.
	checked bool

	// selected is set if the node matches the pool's `nodes` labels.
	selected bool

	// executable is empty while the node has no driver for the pool.
	executable string

	// While installErr or diskErr is set, the pool accepts no new volumes.
	installErr, diskErr error

	space poolSpace

	// hasFault is set if the last run of doctor found a fault.
	hasFault bool

	// controller is the pool's CSI Controller service. It is nil until the driver has been installed.
	controller spec.ControllerServer

	// registrationErr is why the CSI driver is not registered with the kubelet.
	registrationErr error
}

// isPresent reports whether the pool is installed on the node, or should be.
func (s state) isPresent() bool { return s.selected || s.executable != "" }

func (s state) problem() error {
	if s.installErr != nil {
		return s.installErr
	}
	return s.diskErr
}

func (a *agent) addPool(d Driver) *provisioner {
	p := &provisioner{agent: a, Driver: d, recheck: newSignal(), housekeepNow: newSignal(), rebind: newSignal(), reregister: newSignal(), callFailed: newSignal()}
	p.state = state{selected: d.Executable != "", executable: d.Executable}
	a.pools = append(a.pools, p)
	return p
}

func (p *provisioner) currentState() state {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.state
}

func (p *provisioner) update(change func(*state)) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	change(&p.state)
	if p.isStowage() {
		p.metrics.setPool(p.pool, p.state)
	}
}

func (p *provisioner) isStowage() bool   { return p.pool != nil }
func (p *provisioner) isNodeLocal() bool { return p.isStowage() && p.pool.Reach == backends.OwnNode }

// isShared reports whether the pool's storage is reachable from many nodes. For a pool whose file cannot be loaded,
// both isShared and isNodeLocal are false.
func (p *provisioner) isShared() bool {
	return !p.isStowage() || p.pool.Reach != "" && !p.isNodeLocal()
}

// checkAvailable returns the reason why this node cannot create volumes in the pool now, or nil if it can.
func (p *provisioner) checkAvailable() error {
	switch s := p.currentState(); {
	case s.problem() != nil:
		return fmt.Errorf("pool %q is unavailable on node %s: %w", p.pool.Name, p.Node, s.problem())
	case p.installer != nil && !s.checked:
		return errStarting
	case !s.selected:
		return fmt.Errorf("node %s lacks the labels %s, which pool %q lists under nodes", p.Node, labelText(p.nodes), p.pool.Name)
	}
	return nil
}

// checkAvailableFor extends checkAvailable. For a node-local pool it also checks that this node's kubelet can mount the
// kind of PV, CSI or FlexVolume, that the named provisioner creates.
func (p *provisioner) checkAvailableFor(provisionerName string) error {
	switch err, s := p.checkAvailable(), p.currentState(); {
	case err != nil || !p.isNodeLocal():
		return err
	case pvsource.IsCSI(provisionerName):
		return cmp.Or(p.checkCSI(provisionerName), s.registrationErr)
	case IsCSIOnly(s.executable):
		return fmt.Errorf("node %s has no plugin directory for FlexVolume; use the class %s", p.Node, pool.CSIClass(p.pool.Name))
	}
	return nil
}

func (p *provisioner) checkCSI(provisionerName string) error {
	if p.installer != nil && pvsource.IsCSI(provisionerName) && !p.csi {
		return fmt.Errorf("pool %q has no CSI driver; give it `csi: true`, or use the class %s", p.pool.Name, p.Provisioner)
	}
	return nil
}

// SupportsBlock implements controller.BlockProvisioner. It is true for all of a CSI pool's classes, so that a block
// claim of a FlexVolume class reaches checkClaim, whose error says what to do.
func (p *provisioner) SupportsBlock(context.Context) bool { return p.csi }

var errStarting = errors.New("the agent has not yet installed the pool")

// newController must be called before the first informer or request starts, because the
// library writes to client-go's global scheme, which has no lock.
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
		// Retry saving a PV for ever. By default the library deletes the volume after a few failures, even though one
		// of those attempts may have succeeded.
		controller.CreateProvisionedPVLimiter(backOff()),
		// With the finalizer, a PV that is deleted before its claim still has its volume removed. It needs a permission
		// that other drivers' roles do not grant.
		controller.AddFinalizer(p.isStowage()),
		// The library's leader election would also stop node-local pools, and it exits the process when the Lease is
		// lost. See election.go.
		controller.LeaderElection(false),
	)
}

// resync requeues all of the pool's objects. It is called when this agent's responsibility for them may have changed.
func (p *provisioner) resync() {
	if p.Client != nil {
		p.claims.resync()
		p.volumes.resync()
		p.rebind.send()
		for _, v := range p.csiViews {
			v.resync()
		}
	}
}

// volumeName returns the name of a claim's PV and volume. For Stowage it contains a dot, which a pod's inline volume
// name cannot. That proves to the driver that the name came from a PV.
func (p *provisioner) volumeName(claim *corev1.PersistentVolumeClaim) string {
	if p.isStowage() {
		return fmt.Sprintf("pvc-%s.%s", claim.UID, p.pool.Name)
	}
	return fmt.Sprintf("pvc-%s", claim.UID)
}

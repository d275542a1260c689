package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"stowage/driver/kube/internal/csi"
	"stowage/driver/pool"
)

// startCSIControllers starts the equivalents of the external-resizer, external-snapshotter and external-attacher
// sidecars. Each calls the pool's CSI Controller service directly, in this process.
func (p *provisioner) startCSIControllers(ctx context.Context) {
	startController(ctx, p, p.caches.claims, pendingExpansion, p.syncExpansion)
	startController(ctx, p, p.caches.contents, p.pendingContentWork, p.syncContent)
	if p.attaches {
		startController(ctx, p, p.caches.attachments, p.pendingAttachmentWork, p.syncAttachment)
	}
}

// serveCSI keeps the pool's CSI driver registered with the kubelet for as long as the pool is installed on the node.
func (p *provisioner) serveCSI(ctx context.Context) {
	for ctx.Err() == nil {
		if p.currentState().executable == "" || p.node.Load() == nil {
			sleep(ctx, retryPeriod, p.reregister)
			continue
		}
		if err := p.serveKubelet(ctx); err != nil && ctx.Err() == nil {
			p.setRegistrationErr(err)
			sleep(ctx, retryPeriod, nil)
		}
	}
}

// serveKubelet serves the CSI socket. It returns nil when the driver must be registered again or withdrawn: the socket
// has been removed, the topology has changed or the pool has been uninstalled.
func (p *provisioner) serveKubelet(ctx context.Context) error {
	topology := p.topology()
	server, err := csi.New(ctx, csi.Config{Node: p.Node, Root: p.Root, Topology: topology, Command: p.command})
	if err != nil {
		return err
	}
	p.update(func(s *state) { s.controller = server })
	p.resync()

	// One socket serves both plugin registration and CSI. The kubelet's plugin watcher finds it in this directory.
	dir, name := filepath.Join(p.DaemonSet.KubeletDir, "plugins_registry"), pool.CSIDriver(p.pool.Name)+".sock"
	if path := filepath.Join(dir, name); len(path) > csi.MaxSocketPath {
		return fmt.Errorf("the path of its socket, %s, is longer than the limit of %d; give the pool a shorter name", path, csi.MaxSocketPath)
	}
	registry, err := OpenOnNode(p.Root, dir)
	if err != nil {
		return err
	}
	defer registry.Close()
	socket := fmt.Sprintf("/proc/self/fd/%d/%s", registry.Fd(), name)

	serving, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		const period = 10 * time.Second
		for serving.Err() == nil {
			// A wake-up may come before Serve has created the socket, so only the periodic check acts on its absence.
			woken := sleep(serving, period, p.reregister)
			if _, err := os.Lstat(socket); err != nil && !woken || p.currentState().executable == "" || !maps.Equal(topology, p.topology()) {
				stop()
			}
		}
	}()
	err = server.Serve(serving, socket, func(s *grpc.Server) { registration.RegisterRegistrationServer(s, registrar{pool: p}) })
	if serving.Err() != nil {
		return nil
	}
	return err
}

func (p *provisioner) command(ctx context.Context, args ...string) (*exec.Cmd, error) {
	executable := p.currentState().executable
	if executable == "" {
		return nil, fmt.Errorf("node %s no longer has the driver of pool %q", p.Node, p.pool.Name)
	}
	return Command(ctx, p.Root, executable, args...), nil
}

// topology returns the driver's CSI topology. It copies the node's own label, because the kubelet refuses a driver that
// reports a different value.
func (p *provisioner) topology() map[string]string {
	key := corev1.LabelTopologyZone
	if p.isNodeLocal() {
		key = corev1.LabelHostname
	} else if !p.installer.kind.Zoned {
		return nil
	}
	if value := p.node.Load().Labels[key]; value != "" {
		return map[string]string{key: value}
	}
	return nil
}

// setRegistrationErr records why the pool's CSI driver is not registered with the kubelet. A nil err records that it
// is.
func (p *provisioner) setRegistrationErr(err error) {
	driver := pool.CSIDriver(p.pool.Name)
	err = wrap("the CSI driver "+driver+" is not registered with the kubelet, so its volumes cannot be mounted here", err)
	p.update(func(s *state) { s.registrationErr = err })
	p.setProblemOf(driver, "csi", err, "remove that cause or, if the kubelet's root directory is not "+p.DaemonSet.KubeletDir+", install with --kubelet-dir")
	p.capacity.changed.send()
}

// registrar implements the kubelet's plugin registration service.
type registrar struct {
	registration.UnimplementedRegistrationServer
	pool *provisioner
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: pool.CSIDriver(r.pool.pool.Name), SupportedVersions: []string{"1.0.0"}}, nil
}

// NotifyRegistrationStatus records the result. The kubelet itself retries a failed registration.
func (r registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	var err error
	if !status.GetPluginRegistered() {
		err = errors.New(status.GetError())
	}
	r.pool.setRegistrationErr(err)
	return &registration.RegistrationStatusResponse{}, nil
}

// capabilityOf returns the CSI volume capability that matches a PV's access modes and volume mode.
func capabilityOf(pv *corev1.PersistentVolume) *spec.VolumeCapability {
	c := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{FsType: pv.Spec.CSI.FSType}},
	}
	if slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(pv.Spec.AccessModes, corev1.ReadOnlyMany) {
		c.AccessMode.Mode = spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	}
	if isBlock(pv.Spec.VolumeMode) {
		c.AccessType = &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}}
	}
	return c
}

func isBlock(mode *corev1.PersistentVolumeMode) bool {
	return mode != nil && *mode == corev1.PersistentVolumeBlock
}

// messageOf returns the driver's message from a gRPC error, without gRPC's prefix.
func (p *provisioner) messageOf(err error) string {
	return p.forKubectl(grpcstatus.Convert(err).Message())
}

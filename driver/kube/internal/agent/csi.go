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

// maxSocketPath is Linux's limit, which the kubelet meets when it connects.
const maxSocketPath = 107

// startCSIControllers starts what the CSI sidecars would do. Each calls the pool's own Controller service, in this process.
func (p *provisioner) startCSIControllers(ctx context.Context) {
	control(ctx, p, p.caches.claims, growthOf, p.grow)
	control(ctx, p, p.caches.contents, p.needOfContent, p.syncContent)
	if p.attaches {
		control(ctx, p, p.caches.attachments, p.needOfAttachment, p.syncAttachment)
	}
}

// serveCSI keeps the pool's CSI driver before the kubelet for as long as the node has the pool.
func (p *provisioner) serveCSI(ctx context.Context) {
	for ctx.Err() == nil {
		if p.now().executable == "" || p.node.Load() == nil {
			sleep(ctx, retryPeriod, p.reregister)
			continue
		}
		if err := p.serveKubelet(ctx); err != nil && ctx.Err() == nil {
			p.noteRegistration(err)
			sleep(ctx, retryPeriod, nil)
		}
	}
}

// serveKubelet returns nil when the driver is to be registered anew, or not at all.
func (p *provisioner) serveKubelet(ctx context.Context) error {
	topology := p.topology()
	server, err := csi.New(ctx, csi.Config{Node: p.Node, Root: p.Root, Topology: topology, Command: p.command})
	if err != nil {
		return err
	}
	p.update(func(s *state) { s.controller = server })
	p.replay()

	// One socket has both the registration and the CSI services. The kubelet watches this directory for it.
	dir, name := filepath.Join(p.DaemonSet.KubeletDir, "plugins_registry"), pool.CSIDriver(p.pool.Name)+".sock"
	if path := filepath.Join(dir, name); len(path) > maxSocketPath {
		return fmt.Errorf("the path of its socket, %s, is longer than the limit of %d; give the pool a shorter name", path, maxSocketPath)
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
			// Just after a start there is no socket yet.
			woken := sleep(serving, period, p.reregister)
			if _, err := os.Lstat(socket); err != nil && !woken || p.now().executable == "" || !maps.Equal(topology, p.topology()) {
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
	executable := p.now().executable
	if executable == "" {
		return nil, fmt.Errorf("node %s no longer has the driver of pool %q", p.Node, p.pool.Name)
	}
	return Command(ctx, p.Root, executable, args...), nil
}

// topology repeats the node's own label, since the kubelet refuses a driver that gives it another value.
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

// noteRegistration records why the kubelet does not have the pool's CSI driver, or with a nil err that it has.
func (p *provisioner) noteRegistration(err error) {
	driver := pool.CSIDriver(p.pool.Name)
	err = wrap("the CSI driver "+driver+" is not registered with the kubelet, so its volumes cannot be mounted here", err)
	p.update(func(s *state) { s.registrationErr = err })
	p.setProblemOf(driver, "csi", err, "remove that cause or, if the kubelet's root directory is not "+p.DaemonSet.KubeletDir+", install with --kubelet-dir")
	p.capacity.changed.send()
}

// registrar answers the kubelet when it finds the socket.
type registrar struct {
	registration.UnimplementedRegistrationServer
	pool *provisioner
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: pool.CSIDriver(r.pool.pool.Name), SupportedVersions: []string{"1.0.0"}}, nil
}

// NotifyRegistrationStatus has nothing to retry, since the kubelet does that.
func (r registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	var err error
	if !status.GetPluginRegistered() {
		err = errors.New(status.GetError())
	}
	r.pool.noteRegistration(err)
	return &registration.RegistrationStatusResponse{}, nil
}

// capabilityOf says how a CSI PV is used.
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

// messageOf is the driver's own message, without gRPC's words around it.
func (p *provisioner) messageOf(err error) string {
	return p.advise(grpcstatus.Convert(err).Message())
}

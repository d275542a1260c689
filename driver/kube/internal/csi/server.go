// Package csi serves one pool's CSI Identity, Controller and Node services by executing the pool's driver. It keeps no
// state and takes no lock, so the driver's guarantees hold even if this process is killed. It logs nothing, since
// requests carry secrets; the driver writes the pool's log.
//
// The files:
//
//	server.go, identity.go     the socket, and what the services advertise
//	driver.go                  executing the driver, and mapping its errors
//	names.go, options.go       turning a request into the driver's names and options
//	create.go, topology.go     CreateVolume and DeleteVolume
//	attach.go                  ControllerPublishVolume and ControllerUnpublishVolume
//	mount.go, mountpoint.go    staging and publishing
//	expand.go, snapshots.go    expansion and snapshots
//	inspect.go, stats.go       listing, capacity, statistics and health
package csi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"stowage/driver/flex"
)

// MaxSocketPath is Linux's limit on the path of a Unix socket. It also applies to the path by which a client connects.
const MaxSocketPath = 107

// shutdownTimeout is how long calls in progress may take to finish once serving ends.
const shutdownTimeout = 5 * time.Second

// Config says where the services run, and how to reach the driver.
type Config struct {
	// Node is this node's name in the cluster.
	Node string

	// Topology holds the labels of this node that decide which volumes it can reach: its zone or, for a node-local
	// pool, its hostname. The hostname defaults to Node.
	Topology map[string]string

	// Root is where the node's root filesystem is mounted, or empty if it is this process's own root.
	Root string

	// Command returns the command to run the pool's driver, which must be interrupted when ctx ends.
	Command func(ctx context.Context, args ...string) (*exec.Cmd, error)
}

// Server implements the three CSI services. Its methods may also be called directly, as the agent's controllers do.
type Server struct {
	spec.UnimplementedIdentityServer
	spec.UnimplementedControllerServer
	spec.UnimplementedNodeServer

	config Config

	// pool and driver come from the driver's reply to init.
	pool   flex.Pool
	driver flex.Capabilities
}

// New returns a server, after calling the driver's init to learn what the pool supports. That call does not contact the
// storage.
func New(ctx context.Context, config Config) (*Server, error) {
	s := &Server{config: config}
	reply, err := runDriver[flex.Reply](ctx, s, nil, "init")
	if err != nil {
		return nil, errors.New(status.Convert(err).Message())
	}
	if reply.Pool == nil || reply.Capabilities == nil {
		return nil, errors.New("the driver's init names no pool, so it is not Stowage")
	}
	s.pool, s.driver = *reply.Pool, *reply.Capabilities
	if s.isNodeLocal() && len(config.Topology) == 0 {
		s.config.Topology = map[string]string{hostnameLabel: config.Node}
	}
	return s, nil
}

// Serve serves on a Unix socket until ctx ends. Each function in also may register another gRPC service on the socket.
func (s *Server) Serve(ctx context.Context, socket string, also ...func(*grpc.Server)) error {
	listener, err := listen(socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(finishCopies))
	spec.RegisterIdentityServer(server, s)
	spec.RegisterControllerServer(server, s)
	spec.RegisterNodeServer(server, s)
	for _, register := range also {
		register(server)
	}
	ended := make(chan error, 1)
	go func() { ended <- server.Serve(listener) }()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	go server.GracefulStop()
	select {
	case <-ended:
	case <-time.After(shutdownTimeout):
	}
	return nil
}

// listen listens on a Unix socket. It replaces a stale socket left by a killed server, but no live socket or other
// file.
func listen(socket string) (net.Listener, error) {
	if info, err := os.Lstat(socket); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("%s exists and is not a socket; use another path", socket)
		}
		if other, err := net.Dial("unix", socket); err == nil {
			return nil, errors.Join(fmt.Errorf("another server is listening at %s; stop it, or use another path", socket), other.Close())
		}
		if err := os.Remove(socket); err != nil {
			return nil, err
		}
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(socket, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// finishCopies is an interceptor that lets CreateVolume and CreateSnapshot outlast the caller's deadline, which is
// often a few seconds. If a long copy were cancelled, every retry would start from the beginning and none would finish.
func finishCopies(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if info.FullMethod == spec.Controller_CreateVolume_FullMethodName || info.FullMethod == spec.Controller_CreateSnapshot_FullMethodName {
		ctx = context.WithoutCancel(ctx)
	}
	return handle(ctx, request)
}

// Package csi serves one pool's Identity, Controller and Node services by
// executing the pool's driver. It keeps no state and takes no lock, so the
// driver's guarantees hold whenever this process is killed. It logs nothing,
// since requests carry secrets; the driver keeps the pool's log.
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

// stopTime is how long the calls in progress have to finish when serving ends.
const stopTime = 5 * time.Second

// Config says where the services run, and how to reach the driver.
type Config struct {
	// Node is this node's name in the cluster.
	Node string

	// Topology has the labels of this node that decide which volumes it can reach: its
	// zone or, for a node-local pool, its hostname, which is Node unless given.
	Topology map[string]string

	// Root is where this process sees the node's root, if that is not its own.
	Root string

	// Command prepares a run of the pool's driver, which is interrupted when ctx ends.
	Command func(ctx context.Context, args ...string) (*exec.Cmd, error)
}

// Server is the three services. Its methods may also be called directly.
type Server struct {
	spec.UnimplementedIdentityServer
	spec.UnimplementedControllerServer
	spec.UnimplementedNodeServer

	config Config

	// These are the driver's answer to init.
	pool   flex.Pool
	driver flex.Capabilities
}

// New asks the driver what its pool can do. That needs no storage server.
func New(ctx context.Context, config Config) (*Server, error) {
	s := &Server{config: config}
	reply, err := ask[flex.Reply](ctx, s, nil, "init")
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

// Serve answers on a Unix socket until ctx ends. Each of also may register another service there.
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
	case <-time.After(stopTime):
	}
	return nil
}

// listen replaces the socket of a server that was killed, and nothing else.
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

// finishCopies lets a clone or a snapshot outlast its caller's deadline, which is often
// a few seconds. If it were interrupted, every retry would start again and none would end.
func finishCopies(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if info.FullMethod == spec.Controller_CreateVolume_FullMethodName || info.FullMethod == spec.Controller_CreateSnapshot_FullMethodName {
		ctx = context.WithoutCancel(ctx)
	}
	return handle(ctx, request)
}

// Package tunnel connects the sending and receiving drivers of a move, on different nodes, over TLS. Each end has a key
// that was generated for this one connection, and accepts only the other end's.
package tunnel

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"time"

	"stowage/driver/internal/transfer"
)

const connectTimeout = 15 * time.Second

var errWrongPeer = errors.New("the peer has another key")

// NewPeers generates the keys for the two ends of a connection. The caller fills in the address.
func NewPeers() (a, b transfer.Peer) {
	publicA, privateA, _ := ed25519.GenerateKey(nil) // crypto/rand never fails
	publicB, privateB, _ := ed25519.GenerateKey(nil)
	return transfer.Peer{OwnKey: privateA, PeerKey: publicB}, transfer.Peer{OwnKey: privateB, PeerKey: publicA}
}

// tlsConfig authenticates the peer by its public key alone, so neither host names nor the nodes' clocks matter.
func tlsConfig(p transfer.Peer) (*tls.Config, error) {
	if len(p.OwnKey) != ed25519.PrivateKeySize {
		return nil, errors.New("the key for this transfer is missing")
	}
	key, blank := ed25519.PrivateKey(p.OwnKey), new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, blank, blank, key.Public(), key)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:   tls.RequireAnyClientCert, InsecureSkipVerify: true, // VerifyConnection replaces chain verification
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !ed25519.PublicKey(p.PeerKey).Equal(s.PeerCertificates[0].PublicKey) {
				return errWrongPeer
			}
			return nil
		},
	}, err
}

func dial(ctx context.Context, p transfer.Peer) (net.Conn, error) {
	config, err := tlsConfig(p)
	if err != nil {
		return nil, err
	}
	dialer := tls.Dialer{Config: config, NetDialer: &net.Dialer{Timeout: connectTimeout}}
	conn, err := dialer.DialContext(ctx, "tcp", p.Address)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the other node's agent; if a firewall or a network policy is in the way, add --relay, which goes through the API server: %w", err)
	}
	return conn, nil
}

// accept returns the first connection from the expected peer, and closes the listener. Handshakes run concurrently, so
// a connection from anyone else is rejected without delaying the peer.
func accept(ctx context.Context, listener net.Listener, p transfer.Peer) (net.Conn, error) {
	defer listener.Close() //nolint:errcheck // nothing is written to it
	config, err := tlsConfig(p)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	peer := make(chan net.Conn)
	go func() {
		for {
			raw, err := listener.Accept()
			if err != nil {
				cancel(err)
				return
			}
			go handshake(ctx, tls.Server(raw, config), peer)
		}
	}()
	select {
	case conn := <-peer:
		return conn, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func handshake(ctx context.Context, conn *tls.Conn, peer chan<- net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if conn.HandshakeContext(ctx) == nil {
		select {
		case peer <- conn:
			return
		case <-ctx.Done():
		}
	}
	_ = conn.Close() // nothing was sent
}

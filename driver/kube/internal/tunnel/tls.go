// Package tunnel joins two drivers on different nodes, under TLS. Each end has a key
// that was made for this one connection, and accepts no peer but the other.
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

const connectTime = 15 * time.Second

var errStranger = errors.New("the peer has another key")

// NewPeers returns the two ends, without an address.
func NewPeers() (a, b transfer.Peer) {
	publicA, privateA, _ := ed25519.GenerateKey(nil) // the system's randomness never fails
	publicB, privateB, _ := ed25519.GenerateKey(nil)
	return transfer.Peer{OwnKey: privateA, PeerKey: publicB}, transfer.Peer{OwnKey: privateB, PeerKey: publicA}
}

// configure goes by the key alone, so neither names nor the nodes' clocks matter.
func configure(p transfer.Peer) (*tls.Config, error) {
	if len(p.OwnKey) != ed25519.PrivateKeySize {
		return nil, errors.New("the key for this transfer is missing")
	}
	key, blank := ed25519.PrivateKey(p.OwnKey), new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, blank, blank, key.Public(), key)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:   tls.RequireAnyClientCert, InsecureSkipVerify: true, // VerifyConnection stands in for a chain
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !ed25519.PublicKey(p.PeerKey).Equal(s.PeerCertificates[0].PublicKey) {
				return errStranger
			}
			return nil
		},
	}, err
}

func dial(ctx context.Context, p transfer.Peer) (net.Conn, error) {
	config, err := configure(p)
	if err != nil {
		return nil, err
	}
	dialer := tls.Dialer{Config: config, NetDialer: &net.Dialer{Timeout: connectTime}}
	conn, err := dialer.DialContext(ctx, "tcp", p.Address)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the other node's agent; if a firewall or a network policy is in the way, add --relay, which goes through the API server: %w", err)
	}
	return conn, nil
}

// accept closes the listener. A stranger is turned away, and keeps nobody waiting.
func accept(ctx context.Context, listener net.Listener, p transfer.Peer) (net.Conn, error) {
	defer listener.Close() //nolint:errcheck // nothing is written to it
	config, err := configure(p)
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
			go greet(ctx, tls.Server(raw, config), peer)
		}
	}()
	select {
	case conn := <-peer:
		return conn, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func greet(ctx context.Context, conn *tls.Conn, peer chan<- net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, connectTime)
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

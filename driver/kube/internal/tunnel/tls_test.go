package tunnel

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/driver/internal/transfer"
)

// listen returns the address of a receiver that greets the one peer that it accepts.
func listen(t *testing.T, receiver transfer.Peer) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() {
		if conn, err := accept(t.Context(), listener, receiver); err == nil {
			_, _ = io.WriteString(conn, "welcome")
			_ = conn.Close()
		}
	}()
	return listener.Addr().String()
}

func greeting(t *testing.T, sender transfer.Peer, address string) (string, error) {
	sender.Address = address
	conn, err := dial(t.Context(), sender)
	if err != nil {
		return "", err
	}
	defer conn.Close() //nolint:errcheck // nothing is written
	text, err := io.ReadAll(conn)
	return string(text), err
}

func TestEachEndRefusesAPeerWithAnotherKey(t *testing.T) {
	sender, receiver := NewPeers()
	other, _ := NewPeers()
	address := listen(t, receiver)

	silent, err := net.Dial("tcp", address)
	require.NoError(t, err)
	defer silent.Close() //nolint:errcheck // nothing is written

	text, err := greeting(t, transfer.Peer{OwnKey: other.OwnKey, PeerKey: sender.PeerKey}, address)
	require.ErrorContains(t, err, "bad certificate")
	require.Empty(t, text)

	_, err = greeting(t, sender, listen(t, transfer.Peer{OwnKey: other.OwnKey, PeerKey: receiver.PeerKey}))
	require.ErrorIs(t, err, errWrongPeer)

	text, err = greeting(t, sender, address)
	require.NoError(t, err)
	require.Equal(t, "welcome", text, "the others have not used up the one connection")
}

func TestANodeThatCannotBeReachedNamesRelay(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	sender, _ := NewPeers()
	_, err = greeting(t, sender, listener.Addr().String())
	require.ErrorContains(t, err, "--relay")
}

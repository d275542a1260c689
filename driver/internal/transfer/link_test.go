package transfer

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAnIdleLinkLastsAndASilentPeerEndsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		defer near.Close() //nolint:errcheck // a pipe's never fails
		peerCtx, powerOff := context.WithCancel(t.Context())
		defer powerOff()
		link, linked := NewLink(t.Context(), near, near)
		peer, _ := NewLink(peerCtx, far, far)

		time.Sleep(time.Hour)
		require.NoError(t, peer.Send(Message{Step: Stopped}))
		_, err := link.Expect(Stopped)
		require.NoError(t, err)

		powerOff() // which closes nothing
		go func() { _, _ = io.Copy(io.Discard, far) }()
		_, err = link.Expect(Stopped)
		require.ErrorContains(t, err, "nothing has come")
		require.Error(t, linked.Err())
	})
}

func TestAWriteThatNobodyReadsEndsWithTheLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, _ := net.Pipe()
		defer near.Close() //nolint:errcheck // a pipe's never fails
		link, _ := NewLink(t.Context(), near, near)
		require.ErrorContains(t, link.Send(Message{Step: Stopped}), "nothing has come")
	})
}

package transfer

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// However a stream is damaged, the frames that pass are whole ones that were sent, and all those before the damage pass.
func FuzzFrames(f *testing.F) {
	f.Add([]byte("some data"), uint16(20), uint8(0), []byte{})
	f.Add([]byte("some data"), uint16(14), uint8(1), []byte{0xff})
	f.Add([]byte{}, uint16(3), uint8(4), []byte("noise"))
	f.Fuzz(func(t *testing.T, payload []byte, place uint16, lost uint8, noise []byte) {
		frames := [][]byte{frame{data, payload[:min(len(payload), maxPayload)]}.bytes(), Message{Step: Stopped}.Encode(), frame{kind: endOfData}.bytes()}
		sent := slices.Concat(frames...)
		start := int(place) % len(sent)
		arrived := slices.Concat(sent[:start], noise, sent[min(start+int(lost), len(sent)):])

		var passed bytes.Buffer
		err := Forward(&passed, bytes.NewReader(arrived))
		require.Contains(t, []error{ErrDisconnected, errDamaged}, err)
		require.True(t, bytes.HasPrefix(arrived, passed.Bytes()))
		undamaged := 0
		for _, whole := range frames {
			if undamaged+len(whole) > start {
				break
			}
			undamaged += len(whole)
		}
		require.GreaterOrEqual(t, passed.Len(), undamaged)
		for rest := passed.Bytes(); len(rest) > 0; {
			i := slices.IndexFunc(frames, func(whole []byte) bool { return bytes.HasPrefix(rest, whole) })
			require.NotEqual(t, -1, i, "a frame that was never sent has passed: %q", rest)
			rest = rest[len(frames[i]):]
		}
	})
}

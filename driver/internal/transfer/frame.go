package transfer

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"

	"stowage/backends"
)

// frame is the unit of a Link. Its header has the kind, the payload's length, the payload's CRC, and a CRC of those
// three. The payload follows.
type frame struct {
	kind    kind
	payload []byte
}

type kind byte

const (
	message   kind = 'm'
	data      kind = 'd'
	endOfData kind = 'e'
	heartbeat kind = 'h'

	headerLength = 13
	maxPayload   = 256 << 10
)

var (
	// ErrDisconnected means that the connection to the other side, or to the command that started this one, has been
	// lost.
	ErrDisconnected = fmt.Errorf("%w", backends.ErrUnavailable.Errorf("the copy was cut off; try again"))

	errDamaged = backends.ErrUnavailable.Errorf("the data was damaged on its way from one node to the other; try again")
)

func (f frame) header() []byte {
	header := binary.LittleEndian.AppendUint32([]byte{byte(f.kind)}, uint32(len(f.payload)))
	header = binary.LittleEndian.AppendUint32(header, crc32.ChecksumIEEE(f.payload))
	return binary.LittleEndian.AppendUint32(header, crc32.ChecksumIEEE(header))
}

func (f frame) bytes() []byte { return append(f.header(), f.payload...) }

// frameBuffer has room for the largest frame.
type frameBuffer [headerLength + maxPayload]byte

func readFrame(r io.Reader, buffer *frameBuffer) (frame, error) {
	header := buffer[:headerLength]
	if _, err := io.ReadFull(r, header); err != nil {
		return frame{}, ErrDisconnected
	}
	length := binary.LittleEndian.Uint32(header[1:])
	if crc32.ChecksumIEEE(header[:9]) != binary.LittleEndian.Uint32(header[9:]) || length > maxPayload {
		return frame{}, errDamaged
	}
	f := frame{kind(header[0]), buffer[headerLength:][:length]}
	if _, err := io.ReadFull(r, f.payload); err != nil {
		return f, ErrDisconnected
	}
	if crc32.ChecksumIEEE(f.payload) != binary.LittleEndian.Uint32(header[5:]) {
		return f, errDamaged
	}
	return f, nil
}

func (m Message) frame() frame {
	m.Version = version
	text, _ := json.Marshal(m) // it has only strings and numbers, which always marshal
	return frame{message, text}
}

// Encode returns the message as a Link would send it.
func (m Message) Encode() []byte { return m.frame().bytes() }

// Forward copies frames until either side fails. It writes each frame with one call, so that another goroutine can
// insert a message between two frames.
func Forward(to io.Writer, from io.Reader) error {
	buffer := new(frameBuffer)
	for {
		f, err := readFrame(from, buffer)
		if err != nil {
			return err
		}
		if _, err := to.Write(buffer[:headerLength+len(f.payload)]); err != nil {
			return ErrDisconnected
		}
	}
}

package archive

import (
	"archive/tar"
	"fmt"
	"strconv"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// header is the header of one tar entry. This package encodes headers itself, because archive/tar cannot write sparse
// files, and drops the pax records that describe them.
type header struct {
	flag       byte
	path, link string
	stat       *unix.Stat_t

	// size is the number of bytes that follow the header in the archive.
	size int64

	// records holds the encoded pax records.
	records  []byte
	isBinary bool

	// attributeSum is the checksum of the extended attributes in records.
	attributeSum uint64
}

// field is a range of bytes in a ustar header block.
type field struct{ start, end int }

var (
	nameField     = field{0, 100}
	modeField     = field{100, 108}
	uidField      = field{108, 116}
	gidField      = field{116, 124}
	sizeField     = field{124, 136}
	timeField     = field{136, 148}
	checksumField = field{148, 156}
	flagField     = field{156, 157}
	linkField     = field{157, 257}
	magicField    = field{257, 265}
	majorField    = field{329, 337}
	minorField    = field{337, 345}
)

type block [blockSize]byte

func (b *block) at(f field) []byte { return b[f.start:f.end] }

// setNumber writes n in octal, and reports whether it fits. If it does not, it writes zero.
func (b *block) setNumber(f field, n int64) (fits bool) {
	digits := b.at(f)[:f.end-f.start-1]
	if fits = n >= 0 && n < 1<<(3*len(digits)); !fits {
		n = 0
	}
	for i := len(digits) - 1; i >= 0; i, n = i-1, n>>3 {
		digits[i] = '0' + byte(n&7)
	}
	return fits
}

// seal sets the block's type flag, magic and checksum, and returns its bytes.
func (b *block) seal(flag byte) []byte {
	b.at(flagField)[0] = flag
	copy(b.at(magicField), "ustar\x0000")
	copy(b.at(checksumField), "        ")
	var sum int64
	for _, c := range b {
		sum += int64(c)
	}
	b.setNumber(field{checksumField.start, checksumField.end - 1}, sum)
	b[checksumField.end-2] = 0
	return b[:]
}

// record adds a pax record, "LENGTH KEY=VALUE\n", whose length includes its own digits.
func (h *header) record(key, value string) {
	rest := len(key) + len(value) + len(" =\n")
	length := rest + len(strconv.Itoa(rest+len(strconv.Itoa(rest))))
	h.records = strconv.AppendInt(h.records, int64(length), 10)
	for _, part := range []string{" ", key, "=", value, "\n"} {
		h.records = append(h.records, part...)
	}
}

// recordName adds a record whose value is a path. pax assumes UTF-8, so for any other path it first sets hdrcharset.
func (h *header) recordName(key, name string) {
	if !h.isBinary && !utf8.ValidString(name) {
		h.isBinary = true
		h.record("hdrcharset", "BINARY")
	}
	h.record(key, name)
}

func (h *header) write(out *output) error {
	var b block
	if copy(b.at(nameField), h.path) < len(h.path) {
		h.recordName("path", h.path)
	}
	if copy(b.at(linkField), h.link) < len(h.link) {
		h.recordName("linkpath", h.link)
	}
	number := func(f field, key string, n int64) {
		if !b.setNumber(f, n) {
			h.record(key, strconv.FormatInt(n, 10))
		}
	}
	number(uidField, "uid", int64(h.stat.Uid))
	number(gidField, "gid", int64(h.stat.Gid))
	number(sizeField, "size", h.size)
	if seconds, nanoseconds := h.stat.Mtim.Unix(); !b.setNumber(timeField, seconds) || nanoseconds != 0 {
		h.record("mtime", formatTime(seconds, nanoseconds))
	}
	b.setNumber(modeField, int64(h.stat.Mode&^unix.S_IFMT))
	b.setNumber(majorField, int64(unix.Major(h.stat.Rdev)))
	b.setNumber(minorField, int64(unix.Minor(h.stat.Rdev)))
	if err := h.writeRecords(out); err != nil {
		return err
	}
	return out.write(b.seal(h.flag))
}

func (h *header) writeRecords(out *output) error {
	size := int64(len(h.records))
	if size == 0 {
		return nil
	}
	if size > maxHeader {
		return backends.ErrInvalid.Errorf("its name and extended attributes take more than the limit of %s", backends.FormatSize(maxHeader))
	}
	var b block
	copy(b.at(nameField), "./PaxHeaders/entry")
	for _, f := range []field{modeField, uidField, gidField, timeField} {
		b.setNumber(f, 0)
	}
	b.setNumber(sizeField, size)
	for _, part := range [][]byte{b.seal(tar.TypeXHeader), h.records} {
		if err := out.write(part); err != nil {
			return err
		}
	}
	return out.zeroes(padding(size))
}

// formatTime formats a pax timestamp. That is a signed decimal number, so before 1970 the fraction counts backwards.
func formatTime(seconds, nanoseconds int64) string {
	if seconds < 0 && nanoseconds > 0 {
		return fmt.Sprintf("-%d.%09d", -(seconds + 1), 1e9-nanoseconds)
	}
	return fmt.Sprintf("%d.%09d", seconds, nanoseconds)
}

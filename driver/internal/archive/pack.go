package archive

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Pack writes the tree at dir to w as a tar. If it fails, the output has no end marker, and a write to w may still be
// in progress.
func Pack(ctx context.Context, dir string, w io.Writer, o Options) (Totals, error) {
	compressor, err := o.Compression.writer(w)
	if err != nil {
		return Totals{}, err
	}
	p := newPacker(ctx, compressor, o)
	defer p.out.stop()
	if err := walk(ctx, dir, o, p.add); err != nil {
		return p.totals, err
	}
	return p.totals, p.finish()
}

type fileID struct{ device, inode uint64 }

type packer struct {
	Options
	out    *output
	totals Totals
	header header

	// firstNames holds the first path at which each hard-linked file was archived.
	firstNames map[fileID]string

	// content, if set, accumulates the checksum of each file's data.
	content *contentSum
}

func newPacker(ctx context.Context, w io.WriteCloser, o Options) *packer {
	return &packer{Options: o, out: newOutput(ctx, w, o.progress), firstNames: map[fileID]string{}}
}

func (p *packer) finish() error {
	if err := p.out.zeroes(2 * blockSize); err != nil {
		return err
	}
	return p.out.finish()
}

const (
	noteSocket  = "a tar cannot hold a socket, so it is left out"
	noteChanged = "it changed while it was being read"
)

var typeFlags = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFIFO: tar.TypeFifo, unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock,
}

func (p *packer) add(f *walkEntry) error {
	flag, ok := typeFlags[f.kind()]
	if !ok {
		p.note(f.path, noteSocket)
		return nil
	}
	h := &p.header
	if first, ok := p.firstNames[f.id()]; ok && f.isHardLinked() {
		*h = header{flag: tar.TypeLink, path: f.path, link: first, stat: &f.stat, records: h.records[:0]}
		p.totals.Entries++
		return h.write(p.out)
	}
	if err := h.describe(f); err != nil {
		return err
	}
	if p.totals.Entries++; f.isHardLinked() {
		p.firstNames[f.id()] = f.path
	}
	if flag == tar.TypeReg {
		return p.addFile(f, h)
	}
	return h.write(p.out)
}

// describe fills in the header from f, except for the size of its data.
func (h *header) describe(f *walkEntry) (err error) {
	*h = header{flag: typeFlags[f.kind()], path: f.path, stat: &f.stat, records: h.records[:0]}
	if h.flag == tar.TypeSymlink {
		if h.link, err = readLink(f.fileRef); err != nil {
			return err
		}
	}
	return recordAttributes(f.fileRef, h)
}

func readLink(n fileRef) (string, error) {
	target := make([]byte, unix.PathMax)
	length, err := unix.Readlinkat(n.dir, n.name, target)
	if errors.Is(err, unix.EINVAL) {
		err = unix.ENOENT // it is no longer a symlink
	}
	return string(target[:max(length, 0)]), err
}

func (p *packer) addFile(f *walkEntry, h *header) error {
	extents, isExact, err := dataExtents(f.fd, f.stat.Size)
	if err != nil {
		return err
	}
	if !isExact {
		p.note(f.path, "it has more than "+strconv.Itoa(maxExtents)+" holes, so the smallest are stored as zeroes")
	}
	h.size = lengthOf(extents)
	p.totals.Bytes += h.size
	var holeMap []byte
	if h.size < f.stat.Size {
		holeMap = h.markSparse(extents)
	}
	if err := h.write(p.out); err != nil {
		return err
	}
	if err := p.out.write(holeMap); err != nil {
		return err
	}
	for _, e := range extents {
		if err := p.addData(f.fd, e); err != nil {
			return err
		}
	}
	var now unix.Stat_t
	if err := unix.Fstat(f.fd, &now); err != nil || now.Size != f.stat.Size || now.Mtim != f.stat.Mtim {
		p.note(f.path, noteChanged)
	}
	return p.out.zeroes(padding(h.size))
}

// addData copies an extent of a file to the archive. If the file has shrunk it pads with zeroes, since the header
// already has the size.
func (p *packer) addData(fd int, e extent) error {
	for e.length > 0 {
		space, err := p.out.space(e.length)
		if err != nil {
			return err
		}
		n, err := retryEINTR(func() (int, error) { return unix.Pread(fd, space, e.offset) })
		if errors.Is(err, unix.ENOENT) {
			err = unix.ESTALE // the walk skips a file after ENOENT, but this one's header is already written
		}
		if err != nil {
			return os.NewSyscallError("read", err)
		}
		if n == 0 {
			return p.out.zeroes(e.length)
		}
		if p.out.used(n); p.content != nil {
			p.content.add(e.offset, space[:n])
		}
		e = extent{e.offset + int64(n), e.length - int64(n)}
	}
	return nil
}

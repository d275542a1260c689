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

// Pack writes the tree at dir to w. If it fails, what it wrote has no end
// marker, and a write to w may still be under way.
func Pack(ctx context.Context, dir string, w io.Writer, o Options) (Totals, error) {
	compressor, err := o.Compression.writer(w)
	if err != nil {
		return Totals{}, err
	}
	p := packer{Options: o, out: newOutput(ctx, compressor, o.progress), firstNames: map[fileID]string{}}
	defer p.out.stop()
	if err := walk(ctx, dir, o, p.add); err != nil {
		return p.totals, err
	}
	if err := p.out.zeroes(2 * blockSize); err != nil {
		return p.totals, err
	}
	return p.totals, p.out.finish()
}

type fileID struct{ device, inode uint64 }

type packer struct {
	Options
	out    *output
	totals Totals
	header header

	// firstNames has the files with several names.
	firstNames map[fileID]string
}

var typeFlags = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFIFO: tar.TypeFifo, unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock,
}

func (p *packer) add(f *found) (err error) {
	flag, ok := typeFlags[f.kind()]
	if !ok {
		p.note(f.path, "a tar cannot hold a socket, so it is left out")
		return nil
	}
	h := &p.header
	*h = header{flag: flag, path: f.path, stat: &f.stat, records: h.records[:0]}
	id, isShared := fileID{f.stat.Dev, f.stat.Ino}, f.stat.Nlink > 1 && flag != tar.TypeDir
	if first, ok := p.firstNames[id]; ok && isShared {
		h.flag, h.link = tar.TypeLink, first
		p.totals.Entries++
		return h.write(p.out)
	}
	if flag == tar.TypeSymlink {
		if h.link, err = readLink(f.node); err != nil {
			return err
		}
	}
	if err := recordAttributes(f.node, h); err != nil {
		return err
	}
	if p.totals.Entries++; isShared {
		p.firstNames[id] = f.path
	}
	if flag == tar.TypeReg {
		return p.addFile(f, h)
	}
	return h.write(p.out)
}

func readLink(n node) (string, error) {
	target := make([]byte, unix.PathMax)
	length, err := unix.Readlinkat(n.dir, n.name, target)
	if errors.Is(err, unix.EINVAL) {
		err = unix.ENOENT // it is a link no longer
	}
	return string(target[:max(length, 0)]), err
}

func (p *packer) addFile(f *found, h *header) error {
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
		p.note(f.path, "it changed while it was being read")
	}
	return p.out.zeroes(padding(h.size))
}

// addData makes up with zeroes for a file that has shrunk, since the header has promised its size.
func (p *packer) addData(fd int, e extent) error {
	for e.length > 0 {
		space, err := p.out.space(e.length)
		if err != nil {
			return err
		}
		n, err := again(func() (int, error) { return unix.Pread(fd, space, e.offset) })
		if errors.Is(err, unix.ENOENT) {
			err = unix.ESTALE // the walk would leave out a file that has gone, but this one's header is written
		}
		if err != nil {
			return os.NewSyscallError("read", err)
		}
		if n == 0 {
			return p.out.zeroes(e.length)
		}
		p.out.used(n)
		e = extent{e.offset + int64(n), e.length - int64(n)}
	}
	return nil
}

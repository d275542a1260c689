package archive

import (
	"archive/tar"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// patcher applies a patch to a file. It keeps the file's content sum up to date by reading back what it has written.
type patcher struct {
	*unpacker
	scanner *scanner
	fd      int
	content uint64
}

func (r *Replica) patchFile(u *unpacker, h *tar.Header, n fileRef) (err error) {
	size, err := strconv.ParseInt(h.PAXRecords[patchRecord], 10, 64)
	if err != nil {
		return damaged(err)
	}
	if name := h.PAXRecords[renamedRecord]; name != "" {
		if err := r.restoreAside(name, n); err != nil {
			return err
		}
	}
	if n.fd, err = openat(n.dir, n.name, unix.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err != nil {
		return os.NewSyscallError("open", err)
	}
	defer func() { err = cmp.Or(err, os.NewSyscallError("close", unix.Close(n.fd))) }()
	var stat unix.Stat_t
	if err := unix.Fstat(n.fd, &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	content, isKnown := r.contentSums[stampOf(&stat)]
	p := patcher{u, &r.scanner, n.fd, content}
	if err := p.resize(stat.Size, size); err != nil {
		return err
	}
	if err := p.eachExtent(p.write); err != nil {
		return err
	}
	if err := cmp.Or(n.removeAttributes(), u.applyHeader(h, n), os.NewSyscallError("fstat", unix.Fstat(n.fd, &stat))); err != nil {
		return err
	}
	if isKnown {
		r.contentSums[stampOf(&stat)] = p.content
	}
	return nil
}

func (p *patcher) eachExtent(visit func(extent) error) error {
	for {
		var numbers [16]byte
		if _, err := io.ReadFull(p.in, numbers[:]); err != nil {
			return err
		}
		e := extent{int64(binary.LittleEndian.Uint64(numbers[:])), int64(binary.LittleEndian.Uint64(numbers[8:]))}
		if e.length <= 0 {
			return nil
		}
		if err := visit(e); err != nil {
			return err
		}
	}
}

// resize reads the patch's first list, punches holes wherever that has no data, and sets the file's size.
func (p *patcher) resize(oldSize, size int64) error {
	own, _, err := dataExtents(p.fd, oldSize)
	if err != nil {
		return err
	}
	var from int64
	punchUpTo := func(next extent) error {
		for ; len(own) > 0 && own[0].offset < next.offset; own = own[1:] {
			if start, end := max(own[0].offset, from), min(own[0].end(), next.offset); start < end {
				if end == oldSize {
					end = min(end+(-end&(pageSize-1)), next.offset) // otherwise the last block would be zeroed and not freed
				}
				if err := p.punch(extent{start, end - start}); err != nil {
					return err
				}
			}
			if own[0].end() > next.offset {
				break
			}
		}
		from = next.end()
		return nil
	}
	if err := p.eachExtent(punchUpTo); err != nil {
		return err
	}
	if err := punchUpTo(extent{oldSize + pageSize, 0}); err != nil || size == oldSize {
		return err
	}
	return os.NewSyscallError("ftruncate", unix.Ftruncate(p.fd, size))
}

func (p *patcher) punch(e extent) error {
	return p.change(e, func() error {
		err := unix.Fallocate(p.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.offset, e.length)
		if !errors.Is(err, unix.EOPNOTSUPP) {
			return os.NewSyscallError("fallocate", err)
		}
		end, err := unix.Seek(p.fd, 0, io.SeekEnd)
		for offset := e.offset; offset < min(e.end(), end) && err == nil; offset += pageSize {
			err = writeAt(p.fd, zeroPage[:min(min(e.end(), end)-offset, pageSize)], offset)
		}
		return err
	})
}

func (p *patcher) write(e extent) error {
	p.totals.Bytes += e.length
	return p.change(e, func() error {
		for offset := e.offset; offset < e.end(); {
			data, err := p.in.take(e.end() - offset)
			if err != nil {
				return damaged(err)
			}
			if err := writeAt(p.fd, data, offset); err != nil {
				return err
			}
			offset += int64(len(data))
		}
		return nil
	})
}

// change runs op, and updates the content sum by reading the extent's pages before and after.
func (p *patcher) change(e extent, op func() error) error {
	pages := extent{e.offset &^ (pageSize - 1), e.length + e.offset%pageSize + (-e.end() & (pageSize - 1))}
	before, err := p.scanner.sum(p.in.ctx, p.fd, pages)
	if err != nil {
		return err
	}
	if err := op(); err != nil {
		return err
	}
	after, err := p.scanner.sum(p.in.ctx, p.fd, pages)
	p.content += after - before
	return err
}

// removeAttributes removes an open file's extended attributes, before it is given new ones.
func (n fileRef) removeAttributes() error {
	names, err := n.attributeNames()
	for _, name := range names {
		if name == selinuxLabel || belongsToStorage(name) {
			continue
		}
		if err := unix.Fremovexattr(n.fd, name); err != nil {
			return fmt.Errorf("removing its attribute %q: %w", name, err)
		}
	}
	return err
}

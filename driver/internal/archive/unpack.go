package archive

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// Entry types that only GNU tar writes.
const (
	typeVolumeLabel    = 'V'
	typeIncrementalDir = 'D'
)

// Unpack extracts a tar, which may be compressed, into dir. Nothing else may write to dir meanwhile. Owners are set by
// their numeric IDs, and of two entries with the same name the later wins. If it fails, dir holds part of the tree, and
// a read of r may still be in progress.
func Unpack(ctx context.Context, r io.Reader, dir string, o Options) (Totals, error) {
	return (&unpacker{Options: o}).unpack(ctx, r, dir)
}

func (u *unpacker) unpack(ctx context.Context, r io.Reader, dir string) (Totals, error) {
	u.in = newInput(ctx, r, u.progress)
	defer u.in.stop()
	u.dirs.finish = u.finishDir
	defer u.dirs.close()
	if err := u.dirs.open(dir); err != nil {
		return u.totals, err
	}
	for {
		// Use a new tar.Reader for each entry, because file data bypasses it and is taken straight from the input's
		// buffers.
		u.headers.Reset()
		u.entry = tar.NewReader(headerReader{u})
		u.isInHeader = true
		h, err := u.entry.Next()
		if u.isInHeader = false; errors.Is(err, io.EOF) {
			return u.totals, cmp.Or(u.in.finish(), u.dirs.leaveAll())
		} else if err != nil {
			return u.totals, damaged(err)
		}
		h.Name = nameOf(h)
		if err := u.add(h); err != nil {
			return u.totals, at(h.Name, err)
		}
		if err := u.in.skipPadding(); err != nil {
			return u.totals, err
		}
	}
}

type unpacker struct {
	Options
	in     *input
	dirs   dirStack
	totals Totals

	// isStrict makes it an error if an extended attribute cannot be set.
	isStrict bool

	// patchFile is set if the entries are changes to an earlier copy.
	patchFile func(*unpacker, *tar.Header, fileRef) error

	entry *tar.Reader

	// headers collects the raw bytes that entry reads while isInHeader is set, for storedExtents.
	headers    bytes.Buffer
	isInHeader bool
}

type headerReader struct{ *unpacker }

func (r headerReader) Read(p []byte) (int, error) {
	n, err := r.in.Read(p)
	if r.isInHeader {
		// Allow for pax records, a long name, a long link and a sparse map, each at its limit.
		if r.headers.Write(p[:n]); r.headers.Len() > 5*maxHeader {
			return 0, tar.ErrFieldTooLong
		}
	}
	return n, err
}

func (u *unpacker) add(h *tar.Header) error {
	if h.Typeflag == tar.TypeXGlobalHeader || h.Typeflag == typeVolumeLabel {
		return u.skipData()
	}
	path, err := split(h.Name)
	if err != nil {
		return err
	}
	if min(h.Uid, h.Gid) < 0 || int64(max(h.Uid, h.Gid)) >= math.MaxUint32 {
		return backends.ErrInvalid.Errorf("Linux has no such owner as %d:%d", h.Uid, h.Gid)
	}
	u.totals.Entries++
	if h.Typeflag == tar.TypeDir || h.Typeflag == typeIncrementalDir {
		return u.addDir(h, path)
	}
	if len(path) == 0 {
		return backends.ErrInvalid.Errorf("the top of an archive must be a directory")
	}
	parent, err := u.dirs.enter(path[:len(path)-1], false)
	if err != nil {
		return err
	}
	n := fileRef{dir: parent.fd, name: path[len(path)-1], fd: -1}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		if u.patchFile != nil && h.PAXRecords[patchRecord] != "" {
			return u.patchFile(u, h, n)
		}
		return u.addFile(h, n)
	case tar.TypeLink:
		return u.addLink(h, n, path)
	case tar.TypeSymlink:
		err = n.create(func() error { return os.NewSyscallError("symlink", unix.Symlinkat(h.Linkname, n.dir, n.name)) })
	case tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
		kind := map[byte]uint32{tar.TypeFifo: unix.S_IFIFO, tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK}[h.Typeflag]
		err = n.create(func() error {
			return os.NewSyscallError("mknod", unix.Mknodat(n.dir, n.name, kind, int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor)))))
		})
	default:
		return backends.ErrInvalid.Errorf("its type, %q, is not one of a file, a directory, a link, a FIFO or a device", h.Typeflag)
	}
	if err != nil {
		return err
	}
	return u.applyHeader(h, n)
}

func (u *unpacker) skipData() error {
	_, err := io.Copy(io.Discard, u.entry)
	return damaged(err)
}

// create runs call, which creates the file. If an earlier entry has the name, it removes that first, and so never
// writes through a link.
func (n fileRef) create(call func() error) error {
	err := call()
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	if err = unix.Unlinkat(n.dir, n.name, 0); errors.Is(err, unix.EISDIR) {
		err = unix.Unlinkat(n.dir, n.name, unix.AT_REMOVEDIR)
	}
	if err != nil {
		return backends.ErrInvalid.Errorf("an earlier entry of that name is in the way: %w", err)
	}
	return call()
}

func (u *unpacker) addDir(h *tar.Header, path []string) error {
	dir, err := u.dirs.enter(path, true)
	if err != nil {
		return err
	}
	attributes, err := attributesOf(h)
	if err != nil {
		return err
	}
	if u.patchFile != nil {
		if err := (fileRef{fd: dir.fd}).removeAttributes(); err != nil {
			return err
		}
	}
	dir.modified, dir.defaultACL = timeOf(h), attributes[defaultACL]
	delete(attributes, defaultACL)
	if err := u.setMetadata(h, fileRef{fd: dir.fd}, attributes); err != nil {
		return err
	}
	return u.skipData()
}

// finishDir sets a directory's time and default ACL. They are set last, because creating entries would change the one
// and inherit the other.
func (u *unpacker) finishDir(dir *level) error {
	n := fileRef{dir: dir.fd, name: ".", fd: dir.fd}
	if dir.defaultACL != "" {
		if err := u.setAttribute(u.dirs.path(), n, defaultACL, dir.defaultACL); err != nil {
			return err
		}
	}
	return n.setModified(dir.modified)
}

func (u *unpacker) addLink(h *tar.Header, n fileRef, path []string) error {
	target, err := split(h.Linkname)
	if err != nil || slices.Equal(target, path) { // GNU tar links a file to itself if it was named twice
		return err
	}
	err = u.dirs.withParentOf(target, func(dir int, name string) error {
		if u.patchFile != nil && n.isSameFile(fileRef{dir: dir, name: name}) {
			return nil
		}
		return n.create(func() error { return unix.Linkat(dir, name, n.dir, n.name, 0) })
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EPERM) {
		return backends.ErrInvalid.Errorf("it is a hard link to %s, which is no earlier file of the archive", quote(h.Linkname))
	}
	return err
}

func (u *unpacker) addFile(h *tar.Header, n fileRef) error {
	err := n.create(func() (err error) {
		n.fd, err = openat(n.dir, n.name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		return err
	})
	if err != nil {
		return err
	}
	start := u.in.offset
	if err = u.fill(h, n.fd); err == nil {
		u.totals.Bytes += u.in.offset - start
		err = u.applyHeader(h, n)
	}
	// A network filesystem may report a failed write only on close.
	return cmp.Or(err, os.NewSyscallError("close", unix.Close(n.fd)))
}

func (u *unpacker) fill(h *tar.Header, fd int) error {
	extents := []extent{{0, h.Size}}
	if isSparse(h) {
		if err := unix.Ftruncate(fd, h.Size); err != nil {
			return fmt.Errorf("giving it its size of %s: %w", backends.FormatSize(h.Size), err)
		}
		var ok bool
		if extents, ok = storedExtents(h, u.headers.Bytes()); !ok {
			return u.fillFindingHoles(fd, h.Size)
		}
	}
	for _, e := range extents {
		for e.length > 0 {
			data, err := u.in.take(e.length)
			if err != nil {
				return damaged(err)
			}
			if err := writeAt(fd, data, e.offset); err != nil {
				return err
			}
			startWriteback(fd, extent{e.offset, int64(len(data))})
			e = extent{e.offset + int64(len(data)), e.length - int64(len(data))}
		}
	}
	return nil
}

// fillFindingHoles extracts a file in one of GNU's older sparse formats, whose holes archive/tar returns as zeroes.
func (u *unpacker) fillFindingHoles(fd int, size int64) error {
	buffer := make([]byte, min(size, bufferSize))
	for offset := int64(0); offset < size; offset += bufferSize {
		data := buffer[:min(size-offset, bufferSize)]
		if _, err := io.ReadFull(u.entry, data); err != nil {
			return damaged(err)
		}
		if err := cmp.Or(u.in.ctx.Err(), writeWithHoles(fd, data, offset)); err != nil {
			return err
		}
	}
	return u.skipData() // this fails if there is more data than the map accounts for
}

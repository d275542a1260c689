package host

import (
	"errors"
	"fmt"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const extentsPerRequest = 512

// ioctl makes a request for which package unix has no function.
func ioctl[Argument any](f *os.File, request uintptr, argument *Argument) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(unsafe.Pointer(argument))); errno != 0 {
		return errno
	}
	return nil
}

func ioctlAt[Argument any](path string, request uintptr, argument *Argument) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return ioctl(f, request, argument)
}

// mapping is struct fsmap, and mapRequest struct fsmap_head, of the kernel's fsmap.h.
type mapping struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

type mapRequest struct {
	_, _, room, filled uint32
	_                  [6]uint64
	low, high          mapping
	found              [extentsPerRequest]mapping
}

// UnusedExtents returns, in order, the free space on the device of the frozen
// ext4 or xfs at dir. It returns none where the kernel cannot tell.
//
// Deprecated: a damaged filesystem may call blocks free that its files use, so
// a copy that leaves these out can silently lack data.
func UnusedExtents(dir string) (unused []backends.Extent, err error) {
	const (
		getMap             = 0xc0c0583b // FS_IOC_GETFSMAP
		specialOwner, free = 0x10, 1
		last               = 0x20
	)
	root, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	// Before Linux 5.15, a frozen xfs would block this request until it is thawed.
	if stat := new(unix.Statfs_t); unix.Fstatfs(int(root.Fd()), stat) != nil || stat.Type == unix.XFS_SUPER_MAGIC && !KernelIsAtLeast(5, 15) {
		return nil, nil
	}
	r := mapRequest{room: extentsPerRequest}
	r.high = mapping{device: math.MaxUint32, flags: math.MaxUint32, physical: math.MaxUint64, owner: math.MaxUint64, offset: math.MaxUint64}
	for r.low.flags&last == 0 {
		if err := ioctl(root, getMap, &r); err != nil {
			return nil, fmt.Errorf("mapping the free space of %s: %w", dir, err)
		}
		if r.filled == 0 {
			break
		}
		for _, m := range r.found[:r.filled] {
			if m.flags&specialOwner != 0 && m.owner == free {
				unused = append(unused, backends.Extent{Start: int64(m.physical), End: int64(m.physical + m.length)})
			}
		}
		r.low = r.found[r.filled-1]
	}
	return unused, nil
}

// WrittenExtents returns, in order, the parts of a file that are not holes, and so may hold data.
func WrittenExtents(f *os.File) (written []backends.Extent, err error) {
	for e := (backends.Extent{}); ; written = append(written, e) {
		if e.Start, err = f.Seek(e.End, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return written, nil
		}
		if err == nil {
			e.End, err = f.Seek(e.Start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, err
		}
	}
}

// fileExtent is struct fiemap_extent, and fileMapRequest struct fiemap, of the kernel's fiemap.h.
type fileExtent struct {
	logical, physical, length uint64
	_                         [2]uint64
	flags                     uint32
	_                         [3]uint32
}

type fileMapRequest struct {
	start, length      uint64
	_, filled, room, _ uint32
	found              [extentsPerRequest]fileExtent
}

func mapFile(f *os.File, visit func(fileExtent)) error {
	const getMap = 0xc020660b // FS_IOC_FIEMAP
	for r := (fileMapRequest{room: extentsPerRequest}); ; {
		r.length = math.MaxUint64 - r.start
		if err := ioctl(f, getMap, &r); err != nil {
			return fmt.Errorf("mapping %s: %w", f.Name(), err)
		}
		for _, e := range r.found[:r.filled] {
			visit(e)
			r.start = e.logical + e.length
		}
		if r.filled < r.room {
			return nil
		}
	}
}

// AllocatedExtents returns, in order, the parts of a file that have blocks. It
// returns none where the filesystem cannot tell.
func AllocatedExtents(f *os.File) (allocated []backends.Extent) {
	_ = mapFile(f, func(e fileExtent) {
		allocated = append(allocated, backends.Extent{Start: int64(e.logical), End: int64(e.logical + e.length)})
	})
	return allocated
}

// SharedExtents returns the physical extents, as offsets on the disk, that a file shares with other files through
// reflinks.
func SharedExtents(f *os.File) (shared []backends.Extent, err error) {
	const isShared = 0x2000
	err = mapFile(f, func(e fileExtent) {
		if e.flags&isShared != 0 {
			shared = append(shared, backends.Extent{Start: int64(e.physical), End: int64(e.physical + e.length)})
		}
	})
	return shared, err
}

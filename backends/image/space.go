package image

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// metadataSlack is how far below keepFree an allocation may leave the pool. The pool's filesystem needs a few blocks
// to record the allocation itself.
const metadataSlack = backends.MiB

// When a filesystem is made or grown, it writes at most 1/2048 (xfs) or 1/8192 (ext4) of the new space. A thin pool
// must have that much free.
const xfsShare, ext4Share = 2048, 8192

func (b backend) Space(context.Context) (backends.Space, error) {
	space, err := b.freeSpace()
	space.Free = max(space.Free, 0)
	if b.thin {
		space.Largest = min(space.Free, backends.MaxSize/xfsShare) * xfsShare
	}
	return space, err
}

// freeSpace returns the pool's size, and the space that volumes can still be given. That is negative if the disk has
// less free than keepFree.
func (b backend) freeSpace() (backends.Space, error) {
	space, _, err := host.FilesystemSpace(b.Dir)
	needed, neededErr := b.copyOnWriteSpace()
	space.Free -= needed + b.keepFree.Of(space.Total)
	return space, errors.Join(err, neededErr)
}

// allocate runs take, under the pool's lock, if the pool can spare need bytes. Every allocation goes through it, so
// that no two volumes count on the same space. take must write no data, to keep the lock short. If allocate fails, its
// caller frees what take allocated.
func (b backend) allocate(ctx context.Context, need int64, take func() error) error {
	lock, err := host.LockDir(ctx, b.Dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	space, err := b.freeSpace()
	if err != nil {
		return err
	}
	if space.Free <= 0 || need > space.Free {
		return b.NoRoom(need, space, b.keepFree)
	}
	if err = take(); errors.Is(err, unix.EFBIG) {
		return backends.ErrInvalid.Errorf("the filesystem of %s cannot hold a file so large; ask for less", b.Dir)
	} else if err != nil {
		return err
	}
	return b.checkKeepFree()
}

// checkKeepFree fails if the pool has less free than keepFree. It runs after an allocation, to catch what cannot be
// known before: the blocks that mkfs writes in a thin pool, those that a reflink will need, and those that another
// pool on the same filesystem takes at the same moment.
func (b backend) checkKeepFree() error {
	space, err := b.freeSpace()
	if err == nil && space.Free < -metadataSlack {
		return backends.ErrNoSpace.Errorf("that would leave the pool %s short of keepFree's %s; free space in %s, ask for less, or lower keepFree",
			backends.FormatSize(-space.Free), backends.FormatSize(b.keepFree.Of(space.Total)), b.Dir)
	}
	return err
}

// extend lengthens an image to size, and reserves the space. If it fails, the
// image is as it was.
func (b backend) extend(ctx context.Context, image *os.File, size int64, fsType string) error {
	info, err := image.Stat()
	if err != nil || size <= info.Size() {
		return err
	}
	need := size - info.Size()
	if b.thin {
		need /= map[bool]int64{true: xfsShare, false: ext4Share}[fsType == "xfs"]
	}
	begun := false
	err = b.allocate(ctx, need, func() error {
		begun = true
		if err := b.fill(image, b.holesToFill(image, size)); err != nil {
			return err
		}
		return image.Truncate(size)
	})
	if err != nil && begun {
		_ = image.Truncate(info.Size()) // gives back what was allocated past the end
	}
	return err
}

// holesIn returns what is unallocated in parts of an image.
func holesIn(image *os.File, parts ...backends.Extent) []backends.Extent {
	return without(parts, host.AllocatedExtents(image))
}

// holesToFill returns the holes that must be allocated for a volume of this size. A thin pool fills none.
func (b backend) holesToFill(image *os.File, size int64) []backends.Extent {
	if b.thin {
		return nil
	}
	return holesIn(image, backends.Extent{End: size})
}

// restoreReservation allocates again any holes that a tool has punched in a volume's image.
func (b backend) restoreReservation(ctx context.Context, image *os.File) error {
	info, err := image.Stat()
	if err != nil || b.thin {
		return err
	}
	return b.reserve(ctx, image, backends.Extent{End: info.Size()})
}

// reserve allocates the holes in the given parts of an image. The image must have no blocks outside those parts.
func (b backend) reserve(ctx context.Context, image *os.File, parts ...backends.Extent) error {
	holes := holesIn(image, parts...)
	if len(holes) == 0 {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(image.Fd()), &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	// On a filesystem without FIEMAP the whole file looks like a hole, so the count of its blocks limits the estimate.
	need := min(bytesIn(holes), bytesIn(parts)-stat.Blocks*statBlockSize)
	return b.allocate(ctx, need, func() error { return b.fill(image, holes) })
}

// fill allocates holes, and changes neither the image's content nor its length. It must be given only the holes,
// because xfs wants free space for the whole range, even for blocks that the file has already.
func (b backend) fill(image *os.File, holes []backends.Extent) error {
	for _, hole := range holes {
		switch err := fallocate(image, unix.FALLOC_FL_KEEP_SIZE, hole); {
		case errors.Is(err, unix.EOPNOTSUPP) && b.thin:
			return nil
		case errors.Is(err, unix.EOPNOTSUPP):
			return backends.ErrUnavailable.Errorf("the filesystem of %s cannot reserve space; move the pool's root, or set thin: true", b.Dir)
		case err != nil:
			return fmt.Errorf("reserving %s in %s: %w", backends.FormatSize(hole.End-hole.Start), b.Dir, err)
		}
	}
	return nil
}

func fallocate(image *os.File, mode uint32, e backends.Extent) error {
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(int(image.Fd()), mode, e.Start, e.End-e.Start)
	}
	return err
}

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

// overdraft allows for the blocks in which the pool's filesystem notes an allocation.
const overdraft = backends.MiB

// A filesystem writes at most one part in so many of the space that it takes over.
const xfsShare, ext4Share = 2048, 8192

func (b backend) Space(context.Context) (backends.Space, error) {
	space, err := b.balance()
	space.Free = max(space.Free, 0)
	if b.thin {
		space.Largest = min(space.Free, backends.MaxSize/xfsShare) * xfsShare
	}
	return space, err
}

// balance is the pool's one account. Its Free is negative once keepFree has been eaten into.
func (b backend) balance() (backends.Space, error) {
	space, _, err := host.FilesystemSpace(b.Dir)
	owed, owedErr := b.owed()
	space.Free -= owed + b.keepFree.Of(space.Total)
	return space, errors.Join(err, owedErr)
}

// allocate runs take if the pool can give so many bytes. All space is taken
// through it, so that no two volumes count on the same. If it fails, the caller
// gives back what take took. The lock covers only take, which writes no data.
func (b backend) allocate(ctx context.Context, need int64, take func() error) error {
	lock, err := host.LockDir(ctx, b.Dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	space, err := b.balance()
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
	return b.checkBalance()
}

// checkBalance is for what cannot be known beforehand: the blocks that mkfs
// writes in a thin pool, those that a reflink comes to owe, and those that another
// pool on the same filesystem takes at the same moment.
func (b backend) checkBalance() error {
	space, err := b.balance()
	if err == nil && space.Free < -overdraft {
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
		if err := b.fill(image, b.promised(image, size)); err != nil {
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

// promised returns the holes that a volume of this size must not have.
func (b backend) promised(image *os.File, size int64) []backends.Extent {
	if b.thin {
		return nil
	}
	return holesIn(image, backends.Extent{End: size})
}

// restoreReservation allocates again what a tool has punched out of a volume.
func (b backend) restoreReservation(ctx context.Context, image *os.File) error {
	info, err := image.Stat()
	if err != nil || b.thin {
		return err
	}
	return b.reserve(ctx, image, backends.Extent{End: info.Size()})
}

// reserve allocates parts of an image, outside which it has no blocks.
func (b backend) reserve(ctx context.Context, image *os.File, parts ...backends.Extent) error {
	holes := holesIn(image, parts...)
	if len(holes) == 0 {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(image.Fd()), &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	// A filesystem that cannot map a file shows it as one hole.
	need := min(bytesIn(holes), bytesIn(parts)-stat.Blocks*statBlockSize)
	return b.allocate(ctx, need, func() error { return b.fill(image, holes) })
}

// fill allocates holes, and changes neither content nor length. It is given the holes
// alone, since xfs wants free space for all that it is asked, even what the file has already.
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

package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// margin is the setting keepFree. One of its fields is zero.
type margin struct {
	percent float64
	bytes   int64
}

func parseMargin(text string) (margin, error) {
	if number, ok := strings.CutSuffix(text, "%"); ok {
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if err == nil && percent >= 0 && percent < 100 {
			return margin{percent: percent}, nil
		}
		return margin{}, fmt.Errorf("%s is not a percentage from 0%% to below 100%%", backends.Quote(text))
	}
	if text == "0" {
		return margin{}, nil
	}
	bytes, err := backends.ParseTypedSize(text)
	if err != nil {
		return margin{}, fmt.Errorf("%w, or a percentage such as 10%%", err)
	}
	return margin{bytes: bytes}, nil
}

func checkMargin(text string) (string, error) {
	_, err := parseMargin(text)
	return text, err
}

func (m margin) of(total int64) int64 {
	return m.bytes + int64(float64(total)*m.percent/100)
}

func (b backend) Space(context.Context) (backends.Space, error) {
	space, _, err := host.FilesystemSpace(b.Dir)
	owed, owedErr := b.owed()
	space.Free = max(space.Free-owed-b.keepFree.of(space.Total), 0)
	return space, errors.Join(err, owedErr)
}

// allocate runs take if the pool can give so many bytes. Two volumes must not
// both count on the same free space. The lock covers only take, which writes no data.
func (b backend) allocate(ctx context.Context, need int64, take func() error) error {
	lock, err := host.LockDir(ctx, b.Dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	space, err := b.Space(ctx)
	if err != nil {
		return err
	}
	if space.Free == 0 || !b.thin && need > space.Free {
		return backends.ErrNoSpace.Errorf("%s is needed, but the pool has only %s to give, after keepFree's %s; free space in %s, ask for less, or lower keepFree",
			backends.FormatSize(need), backends.FormatSize(space.Free), backends.FormatSize(b.keepFree.of(space.Total)), b.Dir)
	}
	if err = take(); errors.Is(err, unix.EFBIG) {
		return backends.ErrInvalid.Errorf("the filesystem of %s cannot hold a file so large; ask for less", b.Dir)
	}
	return err
}

// extend lengthens an image to size, and reserves the space. If it fails, the
// image is as it was.
func (b backend) extend(ctx context.Context, image *os.File, size int64) error {
	info, err := image.Stat()
	if err != nil || size <= info.Size() {
		return err
	}
	return b.allocate(ctx, size-info.Size(), func() error {
		err := b.fillHoles(image, backends.Extent{End: size})
		if err == nil {
			err = image.Truncate(size)
		}
		if err != nil {
			_ = image.Truncate(info.Size()) // gives back what was allocated past the end
		}
		return err
	})
}

// fillHoles allocates whatever is unallocated in parts of an image. It changes
// neither content nor length. It asks for the holes alone, since xfs wants
// free space for all that it is asked, even what the file has already.
func (b backend) fillHoles(image *os.File, parts ...backends.Extent) error {
	if b.thin {
		return nil
	}
	for _, hole := range without(parts, host.AllocatedExtents(image)) {
		var err error = unix.EINTR
		for errors.Is(err, unix.EINTR) {
			err = unix.Fallocate(int(image.Fd()), unix.FALLOC_FL_KEEP_SIZE, hole.Start, hole.End-hole.Start)
		}
		if errors.Is(err, unix.EOPNOTSUPP) {
			return backends.ErrUnavailable.Errorf("the filesystem of %s cannot reserve space; move the pool's root, or set thin: true", b.Dir)
		}
		if err != nil {
			return fmt.Errorf("reserving %s in %s: %w", backends.FormatSize(hole.End-hole.Start), b.Dir, err)
		}
	}
	return nil
}

package lvm

import (
	"context"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// copyDevice bypasses the page cache, which a large volume would take from the node's pods.
func copyDevice(ctx context.Context, to, from string, size int64, progress func(done, total int64)) error {
	const piece = 4 * backends.MiB
	source, err := os.OpenFile(from, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer source.Close()
	// Direct I/O needs memory that is aligned, as a mapping is.
	buffer, err := unix.Mmap(-1, 0, int(piece), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(buffer) //nolint:errcheck // it fails only for memory that is not mapped
	return fill(ctx, "copying", to, 0, size, piece, func(target *os.File, at, length int64) error {
		if _, err := source.ReadAt(buffer[:length], at); err != nil {
			return err
		}
		_, err := target.WriteAt(buffer[:length], at)
		progress(at+length, size)
		return err
	})
}

// zero is quick on a disk that can write zeros by itself. For any other, the kernel writes them.
func zero(ctx context.Context, device string, start, end int64) error {
	return fill(ctx, "zeroing", device, start, end, 64*backends.MiB, func(target *os.File, at, length int64) error {
		span := [2]uint64{uint64(at), uint64(length)}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, target.Fd(), unix.BLKZEROOUT, uintptr(unsafe.Pointer(&span))); errno != 0 {
			return fmt.Errorf("zeroing %s: %w", device, errno)
		}
		return nil
	})
}

// fill has write cover a device from start to end, piece by piece, and makes that
// durable. Once a quarter of the time has shown that the rest will not do, it gives up.
func fill(ctx context.Context, doing, device string, start, end, piece int64, write func(target *os.File, at, length int64) error) error {
	target, err := os.OpenFile(device, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer target.Close()
	began := time.Now()
	deadline, hasDeadline := ctx.Deadline()
	for at := start; at < end; at += piece {
		if err := ctx.Err(); err != nil {
			return err
		}
		if taken, allowed := time.Since(began), deadline.Sub(began); hasDeadline && at > start && taken > allowed/4 {
			if needed := taken.Seconds() * float64(end-start) / float64(at-start); needed > allowed.Seconds() {
				return backends.ErrInvalid.Errorf("%s %s would take about %.0f seconds on this disk, which is more than the pool's timeout leaves; raise timeout in pool.yaml, or use a thinPool",
					doing, backends.FormatSize(end-start), needed)
			}
		}
		if err := write(target, at, min(piece, end-at)); err != nil {
			return err
		}
	}
	return target.Sync()
}

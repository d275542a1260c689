package image

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	chunkSize = backends.MiB

	// copiers is how many chunks are under way at once, which keeps the disk busy.
	copiers = 4
)

// digest is the hash of a chunk. The zero value stands for a chunk of zeroes.
type digest [sha256.Size]byte

// blockCopy brings one file up to date with another, which may change between updates.
type blockCopy struct {
	from, to *os.File
	length   int64

	mutex   sync.Mutex
	digests map[int64]digest // the digest of each chunk that has been written, by offset
	reading time.Duration
}

func newBlockCopy(from, to *os.File, length int64) *blockCopy {
	// The loop device uses direct I/O, so a read through the page cache could return the old data of an earlier pass.
	// If a file does not support direct I/O, its device does not use it either, so the error can be ignored.
	for _, f := range []*os.File{from, to} {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT)
	}
	return &blockCopy{from: from, to: to, length: length, digests: map[int64]digest{}}
}

// chunks returns the ranges in which the files may differ, rounded out to whole chunks.
func (c *blockCopy) chunks() ([]backends.Extent, error) {
	// Drop the cached pages, which would make unwritten blocks look written.
	_ = unix.Fadvise(int(c.from.Fd()), 0, 0, unix.FADV_DONTNEED)
	written, err := host.WrittenExtents(c.from)
	for i, e := range written {
		written[i] = backends.Extent{Start: e.Start / chunkSize * chunkSize, End: backends.RoundUp(e.End, chunkSize)}
	}
	return union(append(written, c.copied()...)), err
}

// copied returns the chunks that have been written.
func (c *blockCopy) copied() (chunks []backends.Extent) {
	for at := range c.digests {
		chunks = append(chunks, backends.Extent{Start: at, End: at + chunkSize})
	}
	return union(chunks)
}

// readTime estimates how long the updates so far spent reading. Another pass takes at least that long.
func (c *blockCopy) readTime() time.Duration { return c.reading / copiers }

// update copies the chunks that differ. It calls watch after each one, and stops if watch fails.
func (c *blockCopy) update(ctx context.Context, chunks []backends.Extent, watch func(done, total int64) error) error {
	// Direct I/O needs aligned memory, which mmap provides.
	memory, err := unix.Mmap(-1, 0, int(copiers*chunkSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(memory) //nolint:errcheck // it fails only for memory that is not mapped
	buffers := make(chan []byte, copiers)
	for n := range int64(copiers) {
		buffers <- memory[n*chunkSize:][:chunkSize]
	}
	group, running := errgroup.WithContext(ctx)
	var done int64
	total := bytesIn(chunks)
	for _, e := range chunks {
		for at := e.Start; at < e.End && running.Err() == nil; at += chunkSize {
			buffer := <-buffers
			group.Go(func() error {
				defer func() { buffers <- buffer }()
				if err := c.updateChunk(at, buffer); err != nil {
					return err
				}
				c.mutex.Lock()
				defer c.mutex.Unlock()
				host.Checkpoint("copying")
				done += chunkSize
				return watch(done, total)
			})
		}
	}
	return cmp.Or(group.Wait(), ctx.Err())
}

func (c *blockCopy) updateChunk(at int64, buffer []byte) error {
	start := time.Now()
	n, err := c.from.ReadAt(buffer, at)
	if errors.Is(err, io.EOF) && at+int64(n) >= c.length {
		clear(buffer[n:])
	} else if err != nil {
		return fmt.Errorf("reading %s at byte %d: %w", c.from.Name(), at, err)
	}
	var now digest
	if bytes.Count(buffer, []byte{0}) != len(buffer) {
		now = sha256.Sum256(buffer)
	}
	c.mutex.Lock()
	c.reading += time.Since(start)
	changed := c.digests[at] != now
	if changed {
		c.digests[at] = now
	}
	c.mutex.Unlock()
	if changed {
		_, err = c.to.WriteAt(buffer, at)
		return err
	}
	return nil
}

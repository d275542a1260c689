package cephfs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// parallelFiles hides the time that each file waits for its fsync.
	parallelFiles = 16

	// chunkSize is also the least run of zeroes that becomes a hole. CephFS does not tell where a file has any.
	chunkSize = 256 << 10

	// maxAttributeSize is the kernel's limit on a value, and on the list of names.
	maxAttributeSize = 64 << 10

	progressInterval = 200 * time.Millisecond
)

// treeCopier copies from a snapshot, which cannot change, into a directory that
// nobody else has. So it can go by paths, with no fear that a link takes a directory's place.
//
// It does not run cp, because ceph-fuse ignores syncfs, and reports a failed write only to a descriptor that is still open.
type treeCopier struct {
	from, to string

	// These count the work that has been done.
	bytes, entries atomic.Int64

	// firstNames has the first path of each file with several names. Their further names are made at the end.
	firstNames map[uint64]string
	links      [][2]string
	dirs       []string
}

// copyTree gives the empty directory to the content and the attributes of from, durably.
// It reports progress only while there is some, so that the call ends if Ceph falls silent.
func copyTree(ctx context.Context, from, to string, progress func(done, total int64)) error {
	c := &treeCopier{from: from, to: to, firstNames: map[uint64]string{}}
	done := make(chan error, 1)
	go func() { done <- c.run(ctx) }()
	for reported := int64(0); ; {
		select {
		case err := <-done:
			return err
		case <-time.After(progressInterval):
		}
		if now := c.bytes.Load() + c.entries.Load(); now > reported && progress != nil {
			progress(c.bytes.Load(), 0)
			reported = now
		}
	}
}

func (c *treeCopier) run(ctx context.Context) error {
	files, copying := errgroup.WithContext(ctx)
	files.SetLimit(parallelFiles)
	walkErr := filepath.WalkDir(c.from, func(path string, _ fs.DirEntry, err error) error {
		if err := cmp.Or(err, copying.Err()); err != nil {
			return err
		}
		name := strings.TrimPrefix(path, c.from)
		return copyError(name, c.add(copying, files, name))
	})
	if err := cmp.Or(files.Wait(), walkErr); err != nil {
		return err
	}
	for _, link := range c.links {
		c.entries.Add(1)
		if err := unix.Link(c.to+link[0], c.to+link[1]); err != nil {
			return copyError(link[1], err)
		}
	}
	// Directories come last: adding entries changes their times, and would inherit their default ACLs.
	var dirs errgroup.Group
	dirs.SetLimit(parallelFiles)
	for _, name := range c.dirs {
		if ctx.Err() == nil {
			dirs.Go(func() error { return copyError(name, c.finishDir(name)) })
		}
	}
	return cmp.Or(dirs.Wait(), ctx.Err())
}

func copyError(name string, err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return backends.ErrNoSpace.Errorf("copying %q: %w; free space in Ceph, or raise the quota on the pool's path", "."+name, err)
	} else if err != nil {
		return fmt.Errorf("copying %q: %w", "."+name, err)
	}
	return nil
}

// add copies one entry, or leaves it to files or to the end of run.
func (c *treeCopier) add(ctx context.Context, files *errgroup.Group, name string) error {
	c.entries.Add(1)
	var stat unix.Stat_t
	if err := unix.Lstat(c.from+name, &stat); err != nil {
		return err
	}
	kind := stat.Mode & unix.S_IFMT
	if kind != unix.S_IFDIR && stat.Nlink > 1 {
		if first, ok := c.firstNames[stat.Ino]; ok {
			c.links = append(c.links, [2]string{first, name})
			return nil
		}
		c.firstNames[stat.Ino] = name
	}
	var err error
	switch kind {
	case unix.S_IFDIR:
		if c.dirs = append(c.dirs, name); name == "" {
			return nil
		}
		return unix.Mkdir(c.to+name, 0o700)
	case unix.S_IFREG:
		files.Go(func() error { return copyError(name, c.copyFile(ctx, name, stat.Size)) })
		return nil
	case unix.S_IFLNK:
		var target string
		if target, err = os.Readlink(c.from + name); err == nil {
			err = unix.Symlink(target, c.to+name)
		}
	default:
		err = unix.Mknod(c.to+name, kind|0o600, int(stat.Rdev))
	}
	if err != nil {
		return err
	}
	return c.copyAttributes(name)
}

func (c *treeCopier) copyFile(ctx context.Context, name string, size int64) error {
	source, err := os.Open(c.from + name)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(c.to+name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer target.Close()
	buffer, endsInHole := make([]byte, min(size, chunkSize)), false
	for offset := int64(0); offset < size; offset += chunkSize {
		chunk := buffer[:min(size-offset, chunkSize)]
		if _, err := io.ReadFull(source, chunk); err != nil || ctx.Err() != nil {
			return cmp.Or(err, ctx.Err())
		}
		if endsInHole = bytes.Count(chunk, []byte{0}) == len(chunk); !endsInHole {
			if _, err := target.WriteAt(chunk, offset); err != nil {
				return err
			}
		}
		c.bytes.Add(int64(len(chunk)))
	}
	if endsInHole {
		if err := target.Truncate(size); err != nil {
			return err
		}
	}
	if err := c.copyAttributes(name); err != nil {
		return err
	}
	return target.Sync()
}

func (c *treeCopier) finishDir(name string) error {
	if err := c.copyAttributes(name); err != nil {
		return err
	}
	return host.Sync(c.to + name)
}

// copyAttributes starts with the owner, since changing that clears the setuid bit and a file's capabilities.
func (c *treeCopier) copyAttributes(name string) error {
	from, to := c.from+name, c.to+name
	c.entries.Add(1)
	var stat unix.Stat_t
	if err := unix.Lstat(from, &stat); err != nil {
		return err
	}
	if err := unix.Lchown(to, int(stat.Uid), int(stat.Gid)); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(to, stat.Mode&^unix.S_IFMT); err != nil {
			return err
		}
	}
	if err := copyExtendedAttributes(from, to); err != nil {
		return err
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, to, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

// copyExtendedAttributes leaves out Ceph's own, such as a quota.
func copyExtendedAttributes(from, to string) error {
	buffer := make([]byte, maxAttributeSize)
	size, err := unix.Llistxattr(from, buffer)
	if err != nil {
		return fmt.Errorf("listing its attributes: %w", err)
	}
	for name := range strings.SplitSeq(string(buffer[:size]), "\x00") {
		if name == "" || strings.HasPrefix(name, "ceph.") {
			continue
		}
		if size, err = unix.Lgetxattr(from, name, buffer); err == nil {
			err = unix.Lsetxattr(to, name, buffer[:size], 0)
		}
		if err != nil {
			return fmt.Errorf("its attribute %q: %w", name, err)
		}
	}
	return nil
}

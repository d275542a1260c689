package trees

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const page = 4096

type changer struct {
	grower
	top string

	// files are the regular ones among others, and large those of them with much data.
	files, large []string
}

// Change makes the given number of changes, of every kind, to a tree from Grow. Half of them leave modification times
// unchanged.
func Change(t testing.TB, dir string, seed, changes int) {
	defer withoutForks()()
	c := changer{grower: grower{TB: t, Rand: rand.New(rand.NewPCG(uint64(seed), 1))}, top: dir}
	kinds := []func(){c.add, c.overwrite, c.rename, c.punch, c.link, c.remove, c.writeMapped, c.retype, c.resize, c.unshare, c.redecorate, c.exchange}
	for n := range changes {
		c.list()
		kinds[n%len(kinds)]()
	}
}

func (c *changer) list() {
	c.dirs, c.others, c.files, c.large = nil, nil, nil, nil
	require.NoError(c, filepath.WalkDir(c.top, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || entry.Type() == fs.ModeSocket:
		case entry.IsDir():
			c.dirs = append(c.dirs, path)
		default:
			c.others = append(c.others, path)
		}
		if err == nil && entry.Type().IsRegular() {
			if c.files = append(c.files, path); c.stat(path).Blocks > 200 {
				c.large = append(c.large, path)
			}
		}
		return err
	}))
}

func (c *changer) stat(path string) (stat unix.Stat_t) {
	require.NoError(c, unix.Lstat(path, &stat))
	return stat
}

// stealthily sometimes puts back the times of path after op.
func (c *changer) stealthily(path string, op func()) {
	before := c.stat(path)
	if op(); c.IntN(2) == 0 {
		require.NoError(c, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{before.Atim, before.Mtim}, unix.AT_SYMLINK_NOFOLLOW))
	}
}

// anyFile prefers a large one.
func (c *changer) anyFile() string {
	if len(c.large) > 0 && c.IntN(3) > 0 {
		return pick(&c.grower, c.large...)
	}
	return pick(&c.grower, c.files...)
}

// anyEntry is never the top, and seldom a directory, which may hold most of the tree.
func (c *changer) anyEntry() string {
	if len(c.dirs) > 1 && c.IntN(5) == 0 {
		return pick(&c.grower, c.dirs[1:]...)
	}
	return pick(&c.grower, c.anyFile(), pick(&c.grower, c.others...))
}

// newPath is near the top, so that no path grows too long.
func (c *changer) newPath() string {
	shallow := slices.DeleteFunc(slices.Clone(c.dirs), func(dir string) bool { return len(dir) > len(c.top)+300 })
	return filepath.Join(pick(&c.grower, shallow...), fmt.Sprint("new", c.Uint64()))
}

func (c *changer) largeFile(path string) {
	require.NoError(c, os.WriteFile(path, c.bytes(100_000+c.IntN(900_000)), 0o600))
}

func (c *changer) create(path string) {
	pick(&c.grower, c.file, c.largeFile, c.dir, c.sparseFile, c.symlink, c.special)(path)
	c.decorate(path)
}

func (c *changer) add() {
	c.largeFile(c.newPath())
	c.create(c.newPath())
}

func (c *changer) remove() {
	path := c.anyEntry()
	c.stealthily(filepath.Dir(path), func() {
		if !c.holdsMuch(path) {
			require.NoError(c, os.RemoveAll(path))
		}
	})
}

func (c *changer) holdsMuch(dir string) bool {
	inside := slices.DeleteFunc(slices.Clone(c.files), func(path string) bool { return !strings.HasPrefix(path, dir+"/") })
	return len(inside) > len(c.files)/4
}

func (c *changer) retype() {
	if path := c.anyEntry(); !c.holdsMuch(path) {
		require.NoError(c, os.RemoveAll(path))
		c.create(path)
	}
}

func (c *changer) rename() {
	from, to := c.anyEntry(), c.newPath()
	if strings.HasPrefix(to, from+"/") {
		return
	}
	c.stealthily(filepath.Dir(from), func() { require.NoError(c, os.Rename(from, to)) })
	if c.IntN(2) == 0 {
		c.create(from) // as when a log is rotated
	}
}

func (c *changer) exchange() {
	require.NoError(c, unix.Renameat2(unix.AT_FDCWD, c.anyFile(), unix.AT_FDCWD, pick(&c.grower, c.anyFile(), pick(&c.grower, c.others...)), unix.RENAME_EXCHANGE))
}

func (c *changer) link() {
	target, path := pick(&c.grower, c.anyFile(), pick(&c.grower, c.others...)), pick(&c.grower, c.newPath(), c.anyFile())
	if path != target {
		require.NoError(c, os.RemoveAll(path))
		require.NoError(c, os.Link(target, path))
	}
}

// unshare replaces one of a file's names with a copy that differs in nothing else.
func (c *changer) unshare() {
	shared := slices.DeleteFunc(slices.Clone(c.files), func(path string) bool { return c.stat(path).Nlink == 1 })
	if len(shared) == 0 {
		return
	}
	path := pick(&c.grower, shared...)
	c.stripAttributes(path)
	stat := c.stat(path)
	data, err := os.ReadFile(path)
	require.NoError(c, err)
	require.NoError(c, os.Remove(path))
	require.NoError(c, os.WriteFile(path, data, 0o600))
	c.stripAttributes(path)
	require.NoError(c, os.Chown(path, int(stat.Uid), int(stat.Gid)))
	require.NoError(c, unix.Chmod(path, stat.Mode&0o7777))
	require.NoError(c, unix.UtimesNano(path, []unix.Timespec{stat.Atim, stat.Mtim}))
}

func (c *changer) stripAttributes(path string) {
	names := make([]byte, 8<<10)
	n, err := unix.Llistxattr(path, names)
	require.NoError(c, err)
	for name := range strings.SplitSeq(string(names[:n]), "\x00") {
		if name != "" && !strings.HasPrefix(name, "trusted.SGI_") {
			require.NoError(c, unix.Lremovexattr(path, name), name)
		}
	}
}

func (c *changer) redecorate() {
	path := pick(&c.grower, c.anyEntry(), pick(&c.grower, c.dirs...))
	c.stealthily(path, func() {
		if c.stripAttributes(path); c.IntN(2) == 0 {
			c.decorate(path)
		}
	})
}

// edit gives op an open file that is not empty.
func (c *changer) edit(op func(f *os.File, size int64)) {
	path := c.anyFile()
	c.stealthily(path, func() {
		f, err := os.OpenFile(path, os.O_RDWR, 0)
		require.NoError(c, err)
		defer f.Close()
		if size := c.stat(path).Size; size > 0 {
			op(f, size)
		}
	})
}

func (c *changer) overwrite() {
	c.edit(func(f *os.File, size int64) {
		offset := c.Int64N(size)
		data := c.bytes(int(min(size-offset, 1+c.Int64N(5*page))))
		if c.IntN(4) == 0 {
			clear(data)
		}
		_, err := f.WriteAt(data, offset)
		require.NoError(c, err)
	})
}

func (c *changer) writeMapped() {
	c.edit(func(f *os.File, size int64) {
		data, err := unix.Mmap(int(f.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		require.NoError(c, err)
		// Not in a hole, where how much the write fills depends on the size of the kernel's pages.
		if offset, err := f.Seek(c.Int64N(size), unix.SEEK_DATA); err == nil {
			data[offset]++
		}
		require.NoError(c, unix.Munmap(data))
	})
}

func (c *changer) punch() {
	c.edit(func(f *os.File, size int64) {
		require.NoError(c, unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, c.Int64N(size)/page*page, page*(1+c.Int64N(30))))
	})
}

func (c *changer) resize() {
	c.edit(func(f *os.File, size int64) {
		newSize := c.Int64N(2 * size)
		require.NoError(c, f.Truncate(newSize))
		if newSize > size && c.IntN(2) == 0 {
			_, err := f.WriteAt(c.bytes(int(newSize-size)), size)
			require.NoError(c, err)
		}
	})
}

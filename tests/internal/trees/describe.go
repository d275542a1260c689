package trees

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Entry is everything that a copy must preserve of one entry in a tree.
type Entry struct {
	Mode, UID, GID       uint32
	Seconds, Nanoseconds int64
	Device               uint64
	Target, Content      string

	// FirstName is the same for all the names of one file.
	FirstName string

	// Extents are the parts that are not holes.
	Extents, Attributes string
}

// Tree maps paths to their entries.
type Tree map[string]Entry

// Describe reads the tree at dir. It leaves out sockets.
func Describe(t testing.TB, dir string) Tree {
	defer withoutForks()()
	tree, firstNames := Tree{}, map[uint64]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Type() == fs.ModeSocket {
			return err
		}
		var stat unix.Stat_t
		require.NoError(t, unix.Lstat(path, &stat))
		name := "." + strings.TrimPrefix(path, dir)
		if firstNames[stat.Ino] == "" {
			firstNames[stat.Ino] = name
		}
		e := Entry{
			Mode: stat.Mode, UID: stat.Uid, GID: stat.Gid, Seconds: stat.Mtim.Sec, Nanoseconds: stat.Mtim.Nsec,
			Device: stat.Rdev, FirstName: firstNames[stat.Ino], Attributes: attributes(t, path),
		}
		if entry.Type().IsRegular() {
			e.Content, e.Extents = content(t, path)
		} else if entry.Type() == fs.ModeSymlink {
			e.Target, err = os.Readlink(path)
		}
		tree[name] = e
		return err
	}))
	return tree
}

func attributes(t testing.TB, path string) (all string) {
	buffer := make([]byte, 8<<10)
	n, err := unix.Llistxattr(path, buffer)
	require.NoError(t, err)
	for _, name := range slices.Sorted(strings.SplitSeq(string(buffer[:n]), "\x00")) {
		if name != "" && !strings.HasPrefix(name, "trusted.SGI_") { // xfs shows each ACL a second time
			n, err := unix.Lgetxattr(path, name, buffer)
			require.NoError(t, err, name)
			all += fmt.Sprintf("%q=%x ", name, buffer[:n])
		}
	}
	return all
}

func content(t testing.TB, path string) (digest, extents string) {
	f, err := os.Open(path)
	require.NoError(t, err)
	defer f.Close()
	sum := sha256.New()
	size, err := io.Copy(sum, f)
	require.NoError(t, err)
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return fmt.Sprintf("%d %x", size, sum.Sum(nil)), extents
		}
		require.NoError(t, err)
		end, err = f.Seek(start, unix.SEEK_HOLE)
		require.NoError(t, err)
		extents += fmt.Sprintf("%d-%d ", start, end)
	}
}

// RequireSame compares the tree with dir, and fails at the first entry that differs. forget, if set, clears the fields
// that need not have been preserved.
func (want Tree) RequireSame(t testing.TB, dir string, forget func(*Entry)) {
	t.Helper()
	got := Describe(t, dir)
	for path, wanted := range want {
		found, ok := got[path]
		require.True(t, ok, "%q is missing", path)
		if forget != nil {
			forget(&wanted)
			forget(&found)
		}
		require.Equal(t, wanted, found, "%q", path)
	}
	require.Len(t, got, len(want))
}

// Package trees generates awkward trees of files from a seed, and describes trees so that they can be compared.
package trees

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Socket is the one entry of a tree that no tar can hold.
const Socket = "socket"

// withoutForks lasts until its result is called. A child that another test
// starts has our descriptors until its exec, and would keep a mount busy.
func withoutForks() (end func()) {
	syscall.ForkLock.RLock()
	return syscall.ForkLock.RUnlock
}

type grower struct {
	testing.TB
	*rand.Rand
	dirs, others []string
}

// Grow fills dir with the given number of entries, of every kind.
func Grow(t testing.TB, dir string, seed, entries int) {
	defer withoutForks()()
	g := grower{TB: t, Rand: rand.New(rand.NewPCG(uint64(seed), 0)), dirs: []string{dir}}
	kinds := []func(path string){g.file, g.dir, g.sparseFile, g.symlink, g.special, g.file, g.hardLink, g.dir}
	for n := range entries {
		parent := pick(&g, g.dirs...)
		if len(parent) > unix.PathMax/2 {
			parent = dir
		}
		kinds[n%len(kinds)](filepath.Join(parent, g.name(n)))
	}
	require.NoError(t, unix.Mknod(filepath.Join(dir, Socket), unix.S_IFSOCK|0o600, 0))
	for _, path := range append(g.others, g.dirs...) {
		g.decorate(path)
	}
}

func pick[T any](g *grower, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g *grower) bytes(count int) []byte {
	data := make([]byte, count)
	for i := range data {
		data[i] = byte(g.Uint32())
	}
	return data
}

func (g *grower) name(n int) string {
	name := fmt.Sprint(pick(g, "plain", "new\nline", "\xff\xfe\xc3", "naïve 文件", "-rf", "..a", `back\slash`, " =%3D", "BZh9"), n)
	return name + strings.Repeat("x", pick(g, 0, 0, 0, 97-len(name)+g.IntN(4), 255-len(name)))
}

func (g *grower) dir(path string) {
	require.NoError(g, os.Mkdir(path, 0o700))
	g.dirs = append(g.dirs, path)
}

func (g *grower) file(path string) {
	require.NoError(g, os.WriteFile(path, g.bytes(pick(g, 0, 1, 511, 512, 513, 4096, g.IntN(20_000), g.IntN(600_000))), 0o600))
	g.others = append(g.others, path)
}

func (g *grower) sparseFile(path string) {
	const stretch = 1 << 20
	f, err := os.Create(path)
	require.NoError(g, err)
	defer f.Close()
	// The size comes first, or xfs would allocate ahead of the writes.
	size := 2*stretch + g.Int64N(stretch)
	require.NoError(g, f.Truncate(size))
	for range g.IntN(6) {
		data := g.bytes(1 + g.IntN(9000))
		_, err := f.WriteAt(data, pick(g, 0, g.Int64N(stretch), g.Int64N(stretch), size-int64(len(data))))
		require.NoError(g, err)
	}
	g.others = append(g.others, path)
}

func (g *grower) symlink(path string) {
	require.NoError(g, os.Symlink(pick(g, "/", "..", "missing", g.name(0), strings.Repeat("\xffy/", 300)), path))
	g.others = append(g.others, path)
}

func (g *grower) special(path string) {
	// Linux gives the major number 240 to no driver, and xfs has 18 bits for a minor one.
	require.NoError(g, unix.Mknod(path, pick[uint32](g, unix.S_IFIFO, unix.S_IFIFO, unix.S_IFCHR, unix.S_IFBLK), int(unix.Mkdev(240, g.Uint32N(1<<18)))))
	g.others = append(g.others, path)
}

func (g *grower) hardLink(path string) { require.NoError(g, os.Link(pick(g, g.others...), path)) }

func (g *grower) decorate(path string) {
	owner := func() int { return pick(g, 0, 1, 1000, 65534, 3_000_000, 4_000_000_000) }
	require.NoError(g, os.Lchown(path, owner(), owner()))
	info, err := os.Lstat(path)
	require.NoError(g, err)
	sometimes := func(name string, value []byte) {
		if g.IntN(3) == 0 {
			require.NoError(g, unix.Lsetxattr(path, name, value, 0), name)
		}
	}
	sometimes("trusted.note", g.bytes(8))
	if info.Mode().Type() != os.ModeSymlink {
		require.NoError(g, unix.Chmod(path, g.Uint32N(0o10000)))
		sometimes("system.posix_acl_access", g.acl())
	}
	if info.IsDir() || info.Mode().IsRegular() {
		sometimes("user."+pick(g, "plain", "a=b%25 c", "né"), g.bytes(pick(g, 0, 1, 300)))
	}
	if info.IsDir() {
		sometimes("system.posix_acl_default", g.acl())
	} else if info.Mode().IsRegular() {
		sometimes("security.capability", append([]byte{1, 0, 0, 2, 0, 4}, make([]byte, 14)...)) // cap_net_bind_service=ep
	}
	// From 1938 to 2033, which xfs without bigtime can hold.
	modified := unix.Timespec{Sec: g.Int64N(3e9) - 1e9, Nsec: pick(g, 0, g.Int64N(1e9))}
	require.NoError(g, unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW))
}

// acl has the owner, a user, the owning group, a group, the mask and others.
func (g *grower) acl() []byte {
	acl := binary.LittleEndian.AppendUint32(nil, 2)
	for _, tag := range []uint32{0x01, 0x02, 0x04, 0x08, 0x10, 0x20} {
		acl = binary.LittleEndian.AppendUint32(acl, tag|g.Uint32N(8)<<16)
		acl = binary.LittleEndian.AppendUint32(acl, pick[uint32](g, 1, 4321, 3_000_000))
	}
	return acl
}

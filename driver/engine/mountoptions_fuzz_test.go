package engine

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/pool"
)

// No list of mount options gives the kernel a flag or a word that could widen a pod's rights, and the last of ro and rw wins.
func FuzzMountOptions(f *testing.F) {
	f.Add("ro, noatime,strictatime,rw", true)
	f.Add("sync,discard,errors=remount-ro,nouuid,,noexec", true)
	f.Add("suid,dev,bind", false)
	f.Fuzz(func(t *testing.T, text string, isBlock bool) {
		e := Engine{pool: pool.Pool{Kind: backends.Kind{Block: isBlock}}}
		options, err := e.mountOptionsOf(Request{Name: "a.b", MountOptions: text})
		if err != nil {
			require.ErrorIs(t, err, backends.ErrInvalid)
			return
		}
		allowed := uintptr(unix.MS_RDONLY | unix.MS_NOEXEC | unix.MS_NOATIME | unix.MS_NODIRATIME | unix.MS_RELATIME | unix.MS_STRICTATIME)
		var allowedWords []string
		if isBlock {
			allowed |= unix.MS_SYNCHRONOUS | unix.MS_DIRSYNC | unix.MS_LAZYTIME
			allowedWords = []string{"discard", "nodiscard", "nouuid", "errors=remount-ro"}
		}
		require.Zero(t, options.flags&^allowed)
		for _, word := range slices.Concat(options.forFilesystem("ext4"), options.forFilesystem("xfs")) {
			require.Contains(t, allowedWords, word)
		}
		isReadOnly := false
		for word := range strings.SplitSeq(text, ",") {
			word = strings.TrimSpace(word)
			isReadOnly = word == "ro" || isReadOnly && word != "rw"
		}
		require.Equal(t, isReadOnly, options.flags&unix.MS_RDONLY != 0)

		_, err = e.mountOptionsOf(Request{Name: "inline", Pod: &Pod{}, MountOptions: text})
		require.Equal(t, len(options.words) > 0, err != nil, "a pod's own volume may have none")
	})
}

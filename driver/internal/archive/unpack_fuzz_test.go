package archive

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// sampleTree has a file with holes, a file with two names, and a link that leads out of it.
func sampleTree(t testing.TB, dir string) string {
	require.NoError(t, cmp.Or(
		os.MkdirAll(dir+"/d", 0o755), os.WriteFile(dir+"/d/file", []byte("data"), 0o644), os.Link(dir+"/d/file", dir+"/twin"),
		os.Symlink("../outside", dir+"/link"), os.WriteFile(dir+"/sparse", []byte("start"), 0o644), os.Truncate(dir+"/sparse", 5*pageSize)))
	return dir
}

// guardedDir returns an empty directory, and fails the test if anything beside that changes.
func guardedDir(t *testing.T) string {
	top := t.TempDir()
	require.NoError(t, cmp.Or(os.Mkdir(top+"/volume", 0o755), os.Mkdir(top+"/outside", 0o755), os.WriteFile(top+"/outside/file", nil, 0o644)))
	describe := func() (stats [3]unix.Stat_t) {
		for i, name := range []string{"/", "/outside", "/outside/file"} {
			require.NoError(t, unix.Lstat(top+name, &stats[i]))
			stats[i].Atim = unix.Timespec{}
		}
		return stats
	}
	// With an old time, a change shows even within the same tick of the clock.
	require.NoError(t, cmp.Or(os.Chtimes(top, time.Time{}, time.Unix(1, 0)), os.Chtimes(top+"/outside", time.Time{}, time.Unix(1, 0))))
	before := describe()
	t.Cleanup(func() {
		makeReadable(top + "/volume")
		require.Equal(t, before, describe(), "something outside the volume has changed")
	})
	return top + "/volume"
}

// makeReadable undoes modes that would keep out a test that is not root.
func makeReadable(dir string) {
	_ = filepath.WalkDir(dir, func(name string, entry fs.DirEntry, _ error) error {
		if entry != nil && (entry.IsDir() || entry.Type().IsRegular()) {
			_ = os.Chmod(name, 0o700) // a failure shows when it is read
		}
		return nil
	})
}

// withChecksums mends each header's checksum, without which nearly every change to an archive would be refused at once.
func withChecksums(archive []byte) []byte {
	archive = slices.Clone(archive)
	for b := range slices.Chunk(archive, blockSize) {
		if len(b) == blockSize && string(b[257:262]) == "ustar" {
			sum := 0
			copy(b[148:156], "        ")
			for _, c := range b {
				sum += int(c)
			}
			copy(b[148:], fmt.Sprintf("%06o\x00", sum))
		}
	}
	return archive
}

var errTooLarge = errors.New("a file is too large to compare")

// regularFiles reads an archive with the standard library alone, and returns what each regular file is to hold in the end.
func regularFiles(archive []byte) (map[string]string, error) {
	files := map[string]string{}
	for entries := tar.NewReader(bytes.NewReader(archive)); ; {
		h, err := entries.Next()
		switch {
		case errors.Is(err, io.EOF):
			return files, nil
		case err != nil:
			return nil, err
		case h.Size > 1<<20:
			return nil, errTooLarge
		}
		content, err := io.ReadAll(entries)
		if err != nil {
			return nil, err
		}
		name := path.Clean("/" + nameOf(h))
		switch linked, isFile := files[path.Clean("/"+h.Linkname)]; {
		case h.Typeflag == tar.TypeReg, h.Typeflag == tar.TypeCont, h.Typeflag == tar.TypeGNUSparse:
			files[name] = string(content)
		case h.Typeflag == tar.TypeLink && isFile:
			files[name] = linked
		case h.Typeflag != tar.TypeXGlobalHeader && h.Typeflag != typeVolumeLabel:
			delete(files, name)
		}
	}
}

// No archive changes anything outside the volume. One that is accepted gives the files that archive/tar reads in it, and no more than was measured.
func FuzzUnpack(f *testing.F) {
	var packed bytes.Buffer
	_, err := Pack(f.Context(), sampleTree(f, f.TempDir()), &packed, Options{})
	require.NoError(f, err)
	f.Add(packed.Bytes())
	for _, headers := range [][]tar.Header{
		{{Name: "l", Typeflag: tar.TypeSymlink, Linkname: "../outside"}, {Name: "l/file"}},
		{{Name: "l", Typeflag: tar.TypeSymlink, Linkname: "../outside/file"}, {Name: "h", Typeflag: tar.TypeLink, Linkname: "l"}, {Name: "h", Size: 3}},
		{{Name: "a/" + strings.Repeat("b", 120), Size: 3, Format: tar.FormatGNU}, {Name: "a", Typeflag: tar.TypeDir}, {Name: "p", Typeflag: tar.TypeFifo}},
	} {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, h := range headers {
			h.Uid, h.Gid, h.Mode = os.Getuid(), os.Getgid(), 0o700
			require.NoError(f, w.WriteHeader(&h))
			_, err := w.Write([]byte("abc")[:h.Size])
			require.NoError(f, err)
		}
		require.NoError(f, w.Close())
		f.Add(archive.Bytes())
	}
	f.Fuzz(func(t *testing.T, archive []byte) {
		archive = withChecksums(archive)
		want, wantErr := regularFiles(archive)
		if errors.Is(wantErr, errTooLarge) || compressionOf(archive[:min(len(archive), blockSize)]) != "" {
			return
		}
		dir := guardedDir(t)
		unpacked, err := Unpack(t.Context(), bytes.NewReader(archive), dir, Options{})
		if err != nil {
			return
		}
		require.NoError(t, wantErr, "a damaged archive was accepted")
		makeReadable(dir)
		for name, content := range want {
			got, err := os.ReadFile(dir + name)
			require.NoError(t, err)
			require.Equal(t, content, string(got), name)
		}
		measured, err := Measure(t.Context(), io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive))))
		require.NoError(t, err)
		require.True(t, unpacked.Entries <= measured.Entries && unpacked.Bytes <= measured.Bytes, "%v were measured, and %v unpacked", measured, unpacked)
	})
}

// No supplement changes the content of a restored file, or anything outside the volume.
func FuzzSupplement(f *testing.F) {
	var supplement bytes.Buffer
	_, err := WriteSupplement(f.Context(), sampleTree(f, f.TempDir()), &supplement, Options{})
	require.NoError(f, err)
	f.Add(supplement.Bytes())
	f.Fuzz(func(t *testing.T, supplement []byte) {
		dir := sampleTree(t, guardedDir(t))
		_ = ApplySupplement(t.Context(), dir, bytes.NewReader(supplement), time.Time{}, Options{}) // it may be refused
		makeReadable(dir)
		for name, want := range map[string]string{"d/file": "data", "twin": "data", "sparse": "start" + string(make([]byte, 5*pageSize-len("start")))} {
			got, err := os.ReadFile(filepath.Join(dir, name))
			require.NoError(t, err)
			require.Equal(t, want, string(got), name)
		}
	})
}

// An ACL that is imported is exported as text that means the same.
func FuzzACL(f *testing.F) {
	f.Add("user::rw-,user:7:r--,group::r--,mask::r--,other::---")
	f.Add("user:someone:rwx:1000 #effective:r--\ngroup:12:x\n")
	f.Fuzz(func(t *testing.T, text string) {
		acl, err := parseACL(text)
		if err != nil {
			return
		}
		again, err := parseACL(formatACL(acl))
		require.NoError(t, err)
		require.ElementsMatch(t, slices.Collect(slices.Chunk(acl[aclHeaderSize:], aclEntrySize)), slices.Collect(slices.Chunk(again[aclHeaderSize:], aclEntrySize)))
	})
}

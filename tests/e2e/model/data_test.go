//go:build e2e

package model

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// A write makes a new file, points the link "current" at it with one rename, and removes the older
// files. So at every instant the link leads to a whole file, and in a copy that is not of one instant
// it may not. The file's name starts with the write's ID, and its bytes follow from its name.
const link = "current"

func bytesOf(name string) []byte {
	random := rand.NewChaCha8(sha256.Sum256([]byte(name)))
	content := make([]byte, 1+random.Uint64()%(48<<10))
	_, _ = random.Read(content) // it never fails
	return content
}

// withoutForks lasts until its result is called. A child has our descriptors until its exec, and would keep a mount busy.
func withoutForks() (end func()) {
	syscall.ForkLock.RLock()
	return syscall.ForkLock.RUnlock
}

// writeContent syncs nothing: a copy or an unmount must do that. A write may have many rounds.
func writeContent(dir string, id, round int) error {
	defer withoutForks()()
	name := fmt.Sprint(id, "-", round)
	older, err := os.ReadDir(dir)
	file := filepath.Join(dir, name)
	err = cmp.Or(err, os.WriteFile(file, bytesOf(name), 0o644), os.Symlink(name, file+".link"), os.Rename(file+".link", filepath.Join(dir, link)))
	for _, entry := range older {
		if entry.Name() != link {
			err = cmp.Or(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// contentOf returns the ID of the write that made a file. No name stands for a volume that has had none.
func contentOf(name string, content []byte) (id int, err error) {
	if name == "" {
		return 0, nil
	}
	if !bytes.Equal(content, bytesOf(name)) {
		return 0, fmt.Errorf("%s is missing or damaged: it has %d bytes, and was written with %d", name, len(content), len(bytesOf(name)))
	}
	_, err = fmt.Sscanf(name, "%d-", &id)
	return id, err
}

func readContent(dir string) (int, error) {
	defer withoutForks()()
	name, err := os.Readlink(filepath.Join(dir, link))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	content, readErr := os.ReadFile(filepath.Join(dir, name))
	if err = cmp.Or(err, readErr); err != nil {
		return 0, err
	}
	return contentOf(name, content)
}

func contentOfTar(archive io.Reader) (int, error) {
	name, files := "", map[string][]byte{}
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return contentOf(name, files[name])
		} else if err != nil {
			return 0, err
		}
		if path.Base(header.Name) == link {
			name = header.Linkname
		} else if files[path.Base(header.Name)], err = io.ReadAll(entries); err != nil {
			return 0, err
		}
	}
}

// readArchive notes what an export has written. If an interrupted one has left a file at all, that must be whole.
func (e *episode) readArchive(o *operation) {
	file, err := os.Open(o.copy.id)
	if errors.Is(err, fs.ErrNotExist) && o.code != success {
		return
	}
	require.NoError(e, err)
	defer file.Close()
	require.True(e, o.code == success || o.wasHit, "an export that failed has left a file")
	var archive io.Reader = file
	if strings.HasSuffix(o.copy.id, ".gz") {
		archive, err = gzip.NewReader(file)
		require.NoError(e, err)
	}
	o.code, o.copy.size, o.copy.madeOn = success, firstSize, o.node
	o.copy.content, err = contentOfTar(archive)
	require.NoError(e, err, "the archive of %s", o)
	e.archives = append(e.archives, o.copy)
}

var resticProgram = harness.Tool("backup/bin/restic")

// newRepository copies an empty one whose key has the cheapest parameters that scrypt allows.
// With a key from `restic init`, each run of restic would spend half a second on the password.
func newRepository(t *testing.T) string {
	dir := sandbox.Dir(t)
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/repository")))
	for _, name := range []string{"data", "index", "locks", "snapshots"} {
		require.NoError(t, os.Mkdir(filepath.Join(dir, name), 0o700))
	}
	return dir
}

// readBackup is readArchive for a backup, which it reads with restic alone.
func (e *episode) readBackup(o *operation) {
	if o.isInterrupted() {
		e.findBackup(o)
	}
	if o.copy.id == "" {
		require.NotEqual(e, success, o.code, "a backup has no ID")
		return
	}
	dump := exec.Command(resticProgram, "--no-cache", "--no-lock", "-r", e.repository, "-p", e.repository+"/password", "dump", o.copy.id, "/")
	archive, err := dump.Output()
	require.NoError(e, err)
	o.code, o.copy.volume, o.copy.madeOn = success, volumeName(o.volume), o.node
	o.copy.content, err = contentOfTar(bytes.NewReader(archive))
	require.NoError(e, err, "the backup of %s", o)
	e.backups = append(e.backups, o.copy)
}

type listedBackup struct {
	ID, Node string
	Size     int
}

func (e *episode) listBackups(n *node) (listed []listedBackup) {
	d := n.Driver
	d.Argv = []string{harness.Program("stowage")}
	n.do(func() { require.NoError(e, json.Unmarshal([]byte(d.Text("backup", "ls", "-o", "json")), &listed)) })
	return listed
}

// findBackup looks for a backup that an interrupted call has finished.
func (e *episode) findBackup(o *operation) {
	for _, b := range e.listBackups(o.node) {
		if b.Node == o.node.name && !slices.ContainsFunc(e.backups, func(known portableCopy) bool { return known.id == b.ID }) {
			o.copy.id, o.copy.size = b.ID, b.Size>>20
		}
	}
}

package backendtest

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
)

// dataCases mount volumes through the engine, and test what happens to their files.
func dataCases() []testCase {
	enforcesSize := func(f *fixture) bool { return f.pool.EnforcesSize("") }
	hasMode := func(f *fixture) bool { return f.pool.Kind.Options.Has(backends.ModeOption) }
	isRelabelledDevice := func(f *fixture) bool { return f.pool.Kind.Block && has[backends.LabelUpdater](f) }
	return []testCase{
		{name: "a new volume is empty and anybody's to write", run: newVolume},
		{name: "the mode is applied once, and is then the user's", applies: hasMode, run: mode},
		{name: "data outlives its mounts and stays in its volume", run: persistence},
		{name: "a volume that is made again is empty", run: recreation},
		{name: "a read-only mount sits beside a writable one", run: readOnly},
		{name: "a writable mount joins a read-only one", run: writerAfterReader},
		{name: "stale labels never lead to mkfs", applies: isRelabelledDevice, run: staleLabels},
		{name: "a mounted volume is not deleted", run: deleteWhileMounted},
		{name: "growth keeps the data", applies: has[backends.Grower], run: growthWithData},
		{name: "writes stop at the size", applies: enforcesSize, run: sizeLimit},
		{name: "use is measured", applies: has[backends.UsageReporter], run: usage},
	}
}

func (f *fixture) mountNew(name string) string {
	f.Helper()
	return f.mount(name, engine.Request{Name: name, Size: f.size})
}

// withoutForks blocks all forks in this process until its result is called. A child that a parallel test starts shares
// our descriptors until it execs, and would keep a mount busy.
func withoutForks() (end func()) {
	syscall.ForkLock.RLock()
	return syscall.ForkLock.RUnlock
}

func (f *fixture) write(dir string) []byte {
	f.Helper()
	data := make([]byte, backends.MiB)
	_, _ = rand.Read(data)
	defer withoutForks()()
	require.NoError(f, os.WriteFile(filepath.Join(dir, "file"), data, 0o600))
	return data
}

func (f *fixture) requireData(dir string, want []byte) {
	f.Helper()
	defer withoutForks()()
	got, err := os.ReadFile(filepath.Join(dir, "file"))
	require.NoError(f, err)
	require.True(f, bytes.Equal(want, got), "the data has changed")
}

func (f *fixture) requireEmpty(dir string) {
	f.Helper()
	defer withoutForks()()
	entries, err := os.ReadDir(dir)
	require.NoError(f, err)
	require.Empty(f, entries)
}

func (f *fixture) requireMode(dir string, want fs.FileMode) {
	f.Helper()
	info, err := os.Stat(dir)
	require.NoError(f, err)
	require.Equal(f, want, info.Mode().Perm())
}

func newVolume(f *fixture) {
	dir := f.mountNew("data")
	f.requireEmpty(dir)
	f.requireMode(dir, 0o777)
	var stat unix.Statfs_t
	require.NoError(f, unix.Statfs(dir, &stat))
	require.EqualValues(f, unix.ST_NODEV|unix.ST_NOSUID, stat.Flags&(unix.ST_NODEV|unix.ST_NOSUID|unix.ST_RDONLY))
}

func mode(f *fixture) {
	private := engine.Request{Name: "private", Size: f.size, Mode: "0750"}
	dir := f.mount("private", private)
	f.requireMode(dir, 0o750)
	require.NoError(f, os.Chmod(dir, 0o700))
	f.unmount(dir)
	f.requireMode(f.mount("private", private), 0o700)
}

func persistence(f *fixture) {
	dir := f.mountNew("data")
	data := f.write(dir)
	f.requireEmpty(f.mountNew("other"))
	f.unmount(dir)
	f.requireEmpty(dir)
	f.requireData(f.mount("elsewhere", engine.Request{Name: "data"}), data)
}

func recreation(f *fixture) {
	dir := f.mountNew("data")
	f.write(dir)
	f.unmount(dir)
	require.NoError(f, f.engine.Delete(f.Context(), "data"))
	f.requireEmpty(f.mountNew("data"))
}

func readOnly(f *fixture) {
	writable := f.mountNew("data")
	data := f.write(writable)
	protected := f.mount("protected", engine.Request{Name: "data", ReadOnly: true})
	f.requireData(protected, data)
	require.ErrorIs(f, os.Remove(filepath.Join(protected, "file")), unix.EROFS)

	data = f.write(writable)
	f.unmount(writable)
	f.requireData(protected, data)
}

func writerAfterReader(f *fixture) {
	dir := f.mountNew("data")
	data := f.write(dir)
	f.unmount(dir)
	reader := f.mount("reader", engine.Request{Name: "data", ReadOnly: true})
	f.requireData(reader, data)
	f.requireData(reader, f.write(f.mountNew("data")))
	require.ErrorIs(f, os.Remove(filepath.Join(reader, "file")), unix.EROFS)
}

func staleLabels(f *fixture) {
	stale := f.create("data")
	dir := f.mountNew("data")
	data := f.write(dir)
	f.unmount(dir)
	setups := []backends.InitState{backends.Formatting}
	if stale.Labels.Setup == backends.Blank {
		setups = append(setups, backends.Blank)
	}
	for _, stale.Labels.Setup = range setups {
		require.NoError(f, f.backend.Relabel(f.Context(), stale.Key, stale.Labels))
		f.requireData(f.mountNew("data"), data)
		f.unmount(dir)
	}
}

func deleteWhileMounted(f *fixture) {
	dir := f.mountNew("data")
	data := f.write(dir)
	require.ErrorIs(f, f.engine.Delete(f.Context(), "data"), backends.ErrInUse)
	require.ErrorIs(f, f.backend.Delete(f.Context(), f.spec("data").Key), backends.ErrInUse, "the backend refuses too, should the records be lost")
	f.requireData(dir, data)
}

func growthWithData(f *fixture) {
	dir := f.mountNew("data")
	data := f.write(dir)
	before, _, err := host.FilesystemSpace(dir)
	require.NoError(f, err)
	if err := f.engine.Grow(f.Context(), engine.Request{Name: "data"}, dir, 3*f.size); !errors.Is(err, host.ErrOnlineGrowth) {
		require.NoError(f, err)
	}
	f.unmount(dir)

	dir = f.mountNew("data")
	f.requireData(dir, data)
	require.GreaterOrEqual(f, f.lookup(f.spec("data").Key).Size, 3*f.size)
	if f.pool.EnforcesSize("") {
		after, _, err := host.FilesystemSpace(dir)
		require.NoError(f, err)
		require.Greater(f, after.Total, 2*before.Total)
	}
}

func sizeLimit(f *fixture) {
	file, err := os.Create(filepath.Join(f.mountNew("data"), "filler"))
	require.NoError(f, err)
	defer file.Close()
	size := f.lookup(f.spec("data").Key).Size
	chunk := make([]byte, backends.MiB)
	var written int64
	for ; err == nil && written < 2*size; written += backends.MiB {
		if _, err = file.Write(chunk); err == nil {
			err = file.Sync()
		}
	}
	require.True(f, errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT), "after %d bytes: %v", written, err)
	require.Greater(f, written, size/2)
}

func usage(f *fixture) {
	dir := f.mountNew("data")
	f.write(dir)
	f.unmount(dir)
	status, err := f.engine.Describe(f.Context(), "data", true)
	require.NoError(f, err)
	require.NotNil(f, status.Used)
	require.GreaterOrEqual(f, *status.Used, backends.MiB)
	require.Less(f, *status.Used, f.size)
}

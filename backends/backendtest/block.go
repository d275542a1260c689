package backendtest

import (
	"bytes"
	"crypto/rand"
	"os"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
)

// blockCases test raw block volumes.
func blockCases() []testCase {
	hasDevices := func(f *fixture) bool { return f.pool.Kind.Block }
	return []testCase{
		{name: "a raw block volume starts as zeros, keeps its data, and is never formatted", applies: hasDevices, run: rawDevice},
		{name: "a raw block volume grows under its users", applies: func(f *fixture) bool { return hasDevices(f) && has[backends.Grower](f) }, run: rawGrowth},
		{name: "a copy of a raw block volume has what was cached", applies: func(f *fixture) bool { return hasDevices(f) && has[backends.Cloner](f) }, run: rawCopy},
	}
}

func (f *fixture) mountDevice(path, name string, readOnly bool) string {
	f.Helper()
	return f.mount(path, engine.Request{Name: name, Block: true, ReadOnly: readOnly})
}

func (f *fixture) newDevice(name string) string {
	f.Helper()
	f.provision(engine.Request{Name: name, Size: f.size, Block: true})
	return f.mountDevice(name, name, false)
}

// writeDevice writes random data at offset, and does not sync it.
func writeDevice(path string, offset int64) ([]byte, error) {
	data := make([]byte, backends.MiB)
	_, _ = rand.Read(data)
	defer withoutForks()()
	device, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	_, err = device.WriteAt(data, offset)
	return data, err
}

func (f *fixture) requireOnDevice(path string, offset int64, want []byte) {
	f.Helper()
	defer withoutForks()()
	device, err := os.Open(path)
	require.NoError(f, err)
	defer device.Close()
	got := make([]byte, len(want))
	_, err = device.ReadAt(got, offset)
	require.NoError(f, err)
	require.True(f, bytes.Equal(want, got), "the data has changed")
}

func rawDevice(f *fixture) {
	zeros := make([]byte, backends.MiB)
	// Write to a volume and delete it first, since the next one may be given the same blocks.
	_, err := writeDevice(f.newDevice("data"), backends.MiB)
	require.NoError(f, err)
	f.unmount(f.mounts + "/data")
	require.NoError(f, f.engine.Delete(f.Context(), "data"))
	writer := f.newDevice("data")
	for _, offset := range []int64{0, backends.MiB, f.size / 2, f.size - backends.MiB} {
		f.requireOnDevice(writer, offset, zeros)
	}

	data, err := writeDevice(writer, backends.MiB)
	require.NoError(f, err)
	reader := f.mountDevice("reader", "data", true)
	f.requireOnDevice(reader, backends.MiB, data)
	_, err = writeDevice(reader, backends.MiB)
	require.Error(f, err)
	require.ErrorIs(f, f.backend.Delete(f.Context(), f.spec("data").Key), backends.ErrInUse)
	f.unmount(writer)
	f.unmount(reader)

	require.ErrorIs(f, f.engine.Mount(f.Context(), f.mounts+"/files", engine.Request{Name: "data"}), backends.ErrConflict)
	f.requireOnDevice(f.mountDevice("again", "data", false), 0, append(zeros, data...))
}

func rawGrowth(f *fixture) {
	writer, reader := f.newDevice("data"), f.mountDevice("reader", "data", true)
	require.NoError(f, f.engine.Grow(f.Context(), engine.Request{Name: "data"}, writer, 2*f.size))
	v := f.lookup(f.spec("data").Key)
	require.GreaterOrEqual(f, v.Size, 2*f.size)
	require.False(f, v.Labels.Growing)
	for _, path := range []string{writer, reader} {
		size, err := host.DeviceSize(path)
		require.NoError(f, err)
		require.Equal(f, v.Size, size)
	}
	data, err := writeDevice(writer, v.Size-backends.MiB)
	require.NoError(f, err)
	f.requireOnDevice(reader, v.Size-backends.MiB, data)
}

func rawCopy(f *fixture) {
	source := f.newDevice("source")
	data, err := writeDevice(source, 0)
	require.NoError(f, err)
	_, err = f.engine.TakeSnapshot(f.Context(), "source", "monday", func(_, _ int64) {})
	require.NoError(f, err)
	_, err = writeDevice(source, 0)
	require.NoError(f, err)

	_, err = f.engine.Create(f.Context(), engine.Request{Name: "larger", FromSnapshot: "monday"})
	require.ErrorIs(f, err, backends.ErrConflict)
	f.provision(engine.Request{Name: "larger", FromSnapshot: "monday", Size: 2 * f.size, Block: true})
	larger := f.mountDevice("larger", "larger", false)
	f.requireOnDevice(larger, 0, data)
	f.requireOnDevice(larger, 2*f.size-backends.MiB, make([]byte, backends.MiB))
}

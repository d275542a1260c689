package backendtest

import (
	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
)

// cloneCases test clones and snapshots, through the engine and the kernel.
func cloneCases() []testCase {
	return []testCase{
		{name: "a clone starts with its source's data, and the two diverge", applies: has[backends.Cloner], run: divergence},
		{name: "a snapshot keeps its instant, and outlives its volume", applies: has[backends.Cloner], run: restoration},
		{name: "a clone of an unused volume is a new volume", applies: has[backends.Cloner], run: cloneOfNew},
	}
}

func (f *fixture) provision(r engine.Request) backends.Volume {
	f.Helper()
	v, err := f.engine.Create(f.Context(), r)
	require.NoError(f, err)
	return v
}

func divergence(f *fixture) {
	source := f.mountNew("source")
	shared := f.write(source)
	request := engine.Request{Name: "clone", FromVolume: "source"}
	v := f.provision(request)
	require.Equal(f, f.lookup(f.spec("source").Key).Size, v.Size)

	later := f.write(source)
	require.Equal(f, v, f.provision(request), "a repeat copies nothing")
	clone := f.mount("clone", engine.Request{Name: "clone"})
	f.requireData(clone, shared)
	own := f.write(clone)
	f.requireData(source, later)

	f.unmount(source)
	f.unmount(clone)
	require.NoError(f, f.engine.Delete(f.Context(), "source"))
	f.requireData(f.mount("clone", engine.Request{Name: "clone"}), own)
}

func restoration(f *fixture) {
	source := f.mountNew("source")
	data := f.write(source)
	before, _, err := host.FilesystemSpace(source)
	require.NoError(f, err)
	f.unmount(source)
	taken, err := f.engine.TakeSnapshot(f.Context(), "source", "monday", func(_, _ int64) {})
	require.NoError(f, err)
	require.NoError(f, f.engine.Delete(f.Context(), "source"))
	snapshots, err := f.engine.Snapshots(f.Context())
	require.NoError(f, err)
	require.Equal(f, []engine.Snapshot{taken}, snapshots)

	f.provision(engine.Request{Name: "larger", FromSnapshot: "monday", Size: 3 * f.size})
	require.NoError(f, f.engine.DeleteSnapshot(f.Context(), "monday"))
	larger := f.mount("larger", engine.Request{Name: "larger"})
	f.requireData(larger, data)
	after, _, err := host.FilesystemSpace(larger)
	require.NoError(f, err)
	require.Greater(f, after.Total, 2*before.Total)
}

func cloneOfNew(f *fixture) {
	f.provision(engine.Request{Name: "source", Size: f.size})
	f.provision(engine.Request{Name: "clone", FromVolume: "source"})
	clone := f.mount("clone", engine.Request{Name: "clone"})
	f.requireEmpty(clone)
	f.requireMode(clone, 0o777)
}

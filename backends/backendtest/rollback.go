package backendtest

import (
	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
)

func rollbackCases() []testCase {
	cannot := func(f *fixture) bool { return !has[backends.Reverter](f) }
	return []testCase{
		{name: "a rollback keeps the volume's size and owner, and can be undone", applies: has[backends.Reverter], run: rollingBack},
		{name: "a rollback spares a volume that is in use, or is another with the same name", applies: has[backends.Reverter], run: refusedRollback},
		{name: "storage that cannot roll back says so", applies: cannot, run: func(f *fixture) {
			_, err := f.engine.RollBack(f.Context(), "monday", noProgress)
			require.ErrorIs(f, err, backends.ErrInvalid)
		}},
	}
}

func noProgress(_, _ int64) {}

func rollingBack(f *fixture) {
	dir, key, request := f.mountNew("source"), f.spec("source").Key, engine.Request{Name: "source"}
	old := f.write(dir)
	before, _, err := host.FilesystemSpace(dir)
	require.NoError(f, err)
	_, err = f.engine.TakeSnapshot(f.Context(), "source", "monday", noProgress)
	require.NoError(f, err)
	recent := f.write(dir)
	f.unmount(dir)
	require.NoError(f, f.engine.GrowStorage(f.Context(), request, "", 3*f.size))
	require.NoError(f, f.engine.Grant(f.Context(), "source", "shop"))

	kept, err := f.engine.RollBack(f.Context(), "monday", noProgress)
	require.NoError(f, err)
	require.Equal(f, "shop", f.lookup(key).Labels.Owner)
	require.NoError(f, f.engine.DeleteSnapshot(f.Context(), "monday"))
	f.requireData(f.mount("source", request), old)
	after, _, err := host.FilesystemSpace(dir)
	require.NoError(f, err)
	require.Greater(f, after.Total, 2*before.Total)
	f.unmount(dir)

	_, err = f.engine.RollBack(f.Context(), kept.Name, noProgress)
	require.NoError(f, err)
	f.requireData(f.mount("source", request), recent)
}

func refusedRollback(f *fixture) {
	dir := f.mountNew("source")
	taken, err := f.engine.TakeSnapshot(f.Context(), "source", "monday", noProgress)
	require.NoError(f, err)
	_, err = f.engine.RollBack(f.Context(), "monday", noProgress)
	require.ErrorIs(f, err, backends.ErrInUse)
	f.unmount(dir)

	require.NoError(f, f.engine.Delete(f.Context(), "source"))
	_, err = f.engine.RollBack(f.Context(), "monday", noProgress)
	require.ErrorIs(f, err, backends.ErrNotFound)
	f.provision(engine.Request{Name: "source", Size: f.size})
	_, err = f.engine.RollBack(f.Context(), "monday", noProgress)
	require.ErrorIs(f, err, backends.ErrConflict)
	snapshots, err := f.engine.Snapshots(f.Context())
	require.NoError(f, err)
	require.Equal(f, []engine.Snapshot{taken}, snapshots)
}

package backendtest

import (
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/sandbox"
)

// faultCases damage the node's own files in a pool whose data is stored elsewhere.
func faultCases() []testCase {
	isShared := func(f *fixture) bool { return f.pool.Kind.Reach != backends.OwnNode }
	return []testCase{
		{name: "a pod stops though the pool's directory is read-only", applies: isShared, run: readOnlyPool},
		{name: "a pod stops though the node's state is unreadable", applies: isShared, run: unreadableState},
	}
}

func readOnlyPool(f *fixture) {
	root := f.pool.Root
	require.NoError(f, unix.Mount(root, root, "", unix.MS_BIND, ""))
	defer func() { require.NoError(f, unix.Unmount(root, unix.MNT_DETACH)) }()
	dir := f.mountNew("data")
	data := f.write(dir)

	require.NoError(f, unix.Mount("", root, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	f.unmount(dir)
	f.unmount(dir)
	require.Empty(f, sandbox.Mounts(f, f.pool.Dir()))
	require.Empty(f, sandbox.LoopDevices(f.pool.Dir()))

	require.NoError(f, unix.Mount("", root, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
	f.requireRecovery(data)
}

func unreadableState(f *fixture) {
	dir := f.mountNew("data")
	data := f.write(dir)
	path := filepath.Join(f.pool.Dir(), "open", f.spec("data").Key, "state.json")
	whole, err := os.ReadFile(path)
	require.NoError(f, err)

	for content, cause := range map[string]string{string(whole[:len(whole)/2]): "damaged", `{"version": 2}`: "newer Stowage"} {
		require.NoError(f, os.WriteFile(path, []byte(content), 0))
		f.unmount(dir)
		require.Empty(f, sandbox.Mounts(f, dir))
		_, err := f.engine.GC(f.Context())
		require.ErrorContains(f, err, cause)
		require.ErrorContains(f, f.engine.Delete(f.Context(), "data"), cause)
	}

	require.NoError(f, os.WriteFile(path, whole, 0))
	f.requireRecovery(data)
}

func (f *fixture) requireRecovery(data []byte) {
	f.Helper()
	_, err := f.engine.GC(f.Context())
	require.NoError(f, err)
	require.Empty(f, sandbox.Leftovers(f, f.pool.Dir()))
	dir := f.mountNew("data")
	f.requireData(dir, data)
	f.unmount(dir)
}

package backendtest

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/engine"
)

// fileCases test the engine's Fill and Read, on which export and import are built.
func fileCases() []testCase {
	return []testCase{
		{name: "a filled volume appears whole or not at all", run: filling},
		{name: "a volume's files are read beside its pod", run: reading},
	}
}

func filling(f *fixture) {
	labelsAreImmutable := f.create("probe").Labels.Mounted
	require.NoError(f, f.engine.Delete(f.Context(), "probe"))
	request, errGivenUp := engine.Request{Name: "data", Size: f.size}, errors.New("given up")
	_, err := f.engine.Fill(f.Context(), request, func(_ context.Context, dir string) error {
		f.write(dir)
		listed, err := f.engine.List(f.Context(), false)
		require.NoError(f, err)
		require.Empty(f, listed)
		require.ErrorIs(f, f.engine.Mount(f.Context(), filepath.Join(f.mounts, "early"), request), backends.ErrInUse)
		return errGivenUp
	})
	require.ErrorIs(f, err, map[bool]error{true: backends.ErrInvalid, false: errGivenUp}[labelsAreImmutable])
	_, err = f.backend.Lookup(f.Context(), f.spec("data").Key)
	require.ErrorIs(f, err, backends.ErrNotFound)
	if labelsAreImmutable {
		return
	}
	var data []byte
	_, err = f.engine.Fill(f.Context(), request, func(_ context.Context, dir string) error {
		data = f.write(dir)
		return nil
	})
	require.NoError(f, err)
	f.requireData(f.mount("data", engine.Request{Name: "data"}), data)
}

func reading(f *fixture) {
	pod := f.mountNew("data")
	data := f.write(pod)
	require.NoError(f, f.engine.Read(f.Context(), engine.ReadRequest{Name: "data"}, func(_ context.Context, files engine.Files) error {
		require.Equal(f, !has[backends.Cloner](f), files.IsLive)
		require.ErrorIs(f, os.Remove(filepath.Join(files.Dir, "file")), unix.EROFS)
		if later := f.write(pod); files.IsLive {
			data = later
		}
		f.unmount(pod)
		if err := f.engine.Delete(f.Context(), "data"); files.IsLive {
			require.ErrorIs(f, err, backends.ErrInUse)
		} else {
			require.NoError(f, err)
		}
		f.requireData(files.Dir, data)
		return nil
	}))
	volumes, err := f.backend.List(f.Context())
	require.NoError(f, err)
	for _, v := range volumes {
		require.Equal(f, "data", v.Labels.Name, "the temporary copy is gone")
	}
}

package engine_test

import (
	"bytes"
	"context"
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/pool"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) {
	// The fuzz targets mount nothing, and `make fuzz` runs them alone and without root.
	if flag.Parse(); flag.Lookup("test.run").Value.String() == "^$" && flag.Lookup("test.fuzz").Value.String() != "" {
		os.Exit(m.Run())
	}
	sandbox.Main(m, sandbox.Options{})
}

const diskSize = 16 * backends.MiB

// disk is a volume as a storage service hands it over: a device with no
// filesystem. It is an image volume, wiped.
type disk struct {
	*testing.T
	engine  *engine.Engine
	backend backends.Backend
	key     string
	file    string
	dir     string
}

func newImagePool(t *testing.T) pool.Pool {
	p, err := pool.Parse([]byte("name: raw\nbackend: image\nsettings: {keepFree: 0}\nroot: " + sandbox.Dir(t)))
	require.NoError(t, err)
	return p
}

func newDisk(t *testing.T, setup backends.InitState, content []byte) disk {
	p, d := newImagePool(t), disk{T: t, dir: sandbox.Dir(t)}
	var err error
	d.engine, err = engine.New(p, nil)
	require.NoError(t, err)
	d.backend, err = p.Backend(nil)
	require.NoError(t, err)
	v, err := d.engine.Create(t.Context(), engine.Request{Name: "data", Size: diskSize})
	require.NoError(t, err)
	v.Labels.Setup = setup
	require.NoError(t, d.backend.Relabel(t.Context(), v.Key, v.Labels))
	d.key, d.file = v.Key, filepath.Join(p.Dir(), "volumes", v.Key, "image")
	require.NoError(t, os.WriteFile(d.file, content, 0))
	t.Cleanup(func() {
		require.NoError(t, d.engine.Unmount(context.Background(), d.dir))
		require.Empty(t, sandbox.Leftovers(t, p.Dir()))
	})
	return d
}

func zeroesWith(offset int64, text string) []byte {
	content := make([]byte, diskSize)
	copy(content[offset:], text)
	return content
}

func TestADiskIsFormattedOnlyOnEvidence(t *testing.T) {
	for name, c := range map[string]struct {
		setup     backends.InitState
		content   []byte
		readOnly  bool
		formatted bool
	}{
		"new and blank":               {setup: backends.Blank, content: zeroesWith(0, ""), formatted: true},
		"our mkfs was cut short":      {setup: backends.Formatting, content: zeroesWith(4096, "half a filesystem"), formatted: true},
		"a read-only mount":           {setup: backends.Blank, content: zeroesWith(0, ""), readOnly: true},
		"data in the first MiB":       {setup: backends.Blank, content: zeroesWith(backends.MiB-1, "x")},
		"data in the last MiB":        {setup: backends.Blank, content: zeroesWith(diskSize-backends.MiB, "x")},
		"a spare LUKS header inside":  {setup: backends.Blank, content: zeroesWith(2*backends.MiB, "SKUL\xba\xbe\x00\x02")},
		"blank, but it has been used": {setup: backends.Ready, content: zeroesWith(0, "")},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDisk(t, c.setup, c.content)
			err := d.engine.Mount(t.Context(), d.dir, engine.Request{Name: "data", ReadOnly: c.readOnly})
			if c.formatted {
				require.NoError(t, err)
				require.NoError(t, os.WriteFile(filepath.Join(d.dir, "file"), nil, 0o600))
				v, err := d.backend.Lookup(t.Context(), d.key)
				require.NoError(t, err)
				require.Equal(t, backends.Ready, v.Labels.Setup)
				return
			}
			require.ErrorIs(t, err, backends.ErrConflict)
			after, err := os.ReadFile(d.file)
			require.NoError(t, err)
			require.True(t, bytes.Equal(c.content, after), "the disk was written to")
		})
	}
}

func TestAFailedProbeIsNotABlankDisk(t *testing.T) {
	tools := sandbox.Dir(t)
	require.NoError(t, os.WriteFile(filepath.Join(tools, "blkid"), []byte("#!/bin/sh\necho I/O error; exit 4\n"), 0o755))
	t.Setenv("PATH", tools)
	blank := zeroesWith(0, "")
	d := newDisk(t, backends.Blank, blank)
	require.ErrorContains(t, d.engine.Mount(t.Context(), d.dir, engine.Request{Name: "data"}), "I/O error")
	after, err := os.ReadFile(d.file)
	require.NoError(t, err)
	require.True(t, bytes.Equal(blank, after), "the disk was written to")
}

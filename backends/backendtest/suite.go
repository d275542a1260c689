// Package backendtest is the conformance suite that every backend passes. Its
// cases go by what a backend can do, never by its name, and those about data
// mount real volumes through the engine. It needs root: see package sandbox.
package backendtest

import (
	"crypto/rand"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/pool"
	"stowage/tests/sandbox"
)

// Subject is a backend to test.
type Subject struct {
	// Pool is the text of a pool.yaml. Each case gets a new name and a new root.
	Pool string

	// Size is small, but one that the backend can make.
	Size int64
}

// Run runs every case that applies to the subject.
func Run(t *testing.T, s Subject) {
	for _, c := range slices.Concat(contractCases(), dataCases(), faultCases(), cloneCases(), rollbackCases(), fileCases(), blockCases()) {
		f := newFixture(t, s)
		if c.applies != nil && !c.applies(f) {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			f.T = t
			c.run(f)
			f.removeAll()
		})
	}
}

type testCase struct {
	name    string
	applies func(*fixture) bool
	run     func(*fixture)
}

func has[Ability any](f *fixture) bool {
	_, ok := f.backend.(Ability)
	return ok
}

// fixture is an empty pool.
type fixture struct {
	*testing.T
	pool    pool.Pool
	backend backends.Backend
	engine  *engine.Engine
	size    int64
	mounts  string
}

func newFixture(t *testing.T, s Subject) *fixture {
	f := &fixture{size: s.Size, mounts: sandbox.Dir(t)}
	var err error
	name := backends.Key("", rand.Text()[:4])
	f.pool, err = pool.Parse([]byte(s.Pool))
	require.NoError(t, err)
	f.pool.Name, f.pool.Root = name, sandbox.Dir(t)
	f.backend, err = f.pool.Backend(nil)
	require.NoError(t, err)
	f.engine, err = engine.New(f.pool, nil)
	require.NoError(t, err)
	return f
}

func (f *fixture) spec(name string) backends.Spec {
	return backends.Spec{Key: backends.Key(f.pool.Name, name), Size: f.size, Labels: backends.Labels{Name: name}}
}

func (f *fixture) create(name string) backends.Volume {
	f.Helper()
	v, err := f.backend.Create(f.Context(), f.spec(name))
	require.NoError(f, err)
	return v
}

func (f *fixture) lookup(key string) backends.Volume {
	f.Helper()
	v, err := f.backend.Lookup(f.Context(), key)
	require.NoError(f, err)
	return v
}

func (f *fixture) mount(dir string, r engine.Request) string {
	f.Helper()
	dir = filepath.Join(f.mounts, dir)
	require.NoError(f, f.engine.Mount(f.Context(), dir, r))
	return dir
}

func (f *fixture) unmount(dir string) {
	f.Helper()
	require.NoError(f, f.engine.Unmount(f.Context(), dir))
}

// removeAll ends every case by showing that nothing is left.
func (f *fixture) removeAll() {
	for _, dir := range sandbox.Mounts(f, f.mounts) {
		f.unmount(dir)
	}
	volumes, err := f.backend.List(f.Context())
	require.NoError(f, err)
	for _, v := range volumes {
		require.NoError(f, f.backend.Delete(f.Context(), v.Key))
	}
	volumes, err = f.backend.List(f.Context())
	require.NoError(f, err)
	require.Empty(f, volumes)
	require.Empty(f, sandbox.Leftovers(f, f.pool.Dir()))
}

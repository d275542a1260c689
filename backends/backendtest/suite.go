// Package backendtest is the conformance suite that every backend must pass. It selects cases by what a backend can do,
// and never by its name. The cases about data mount real volumes through the engine, so the suite needs root: see
// package sandbox.
package backendtest

import (
	"crypto/rand"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/all"
	"stowage/driver/engine"
	"stowage/driver/pool"
	"stowage/tests/sandbox"
)

// Subject is a backend to test.
type Subject struct {
	// Pool is the text of a pool.yaml. Each case replaces its name and its root with new ones.
	Pool string

	// Size is the size of the volumes to create. It should be the smallest that the backend supports.
	Size int64

	// Kind, if set, is the backend that Pool names. It is needed only for one that package all does not list.
	Kind *backends.Kind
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

func has[Interface any](f *fixture) bool {
	_, ok := f.backend.(Interface)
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
	kinds := all.Kinds()
	if s.Kind != nil {
		kinds = []backends.Kind{*s.Kind}
	}
	f.pool, err = pool.ParseWith([]byte(s.Pool), kinds)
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

// removeAll unmounts and deletes everything at the end of a case, and checks that nothing is left behind.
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

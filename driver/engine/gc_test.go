package engine_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/tests/sandbox"
)

// cachingBackend is a backend with another DropCaches.
type cachingBackend struct {
	backends.Backend
	drop func()
}

func (b cachingBackend) DropCaches(context.Context) error {
	b.drop()
	return nil
}

func TestGCWaitsForARemovalThatOutlastsItsDeadline(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var isDropped atomic.Bool
	p := newImagePool(t)
	newImage := p.Kind.New
	p.Kind.New = func(c backends.Config) (backends.Backend, error) {
		image, err := newImage(c)
		return cachingBackend{image, func() {
			cancel()
			time.Sleep(20 * time.Millisecond)
			isDropped.Store(true)
		}}, err
	}
	e, err := engine.New(p, nil)
	require.NoError(t, err)

	_, err = e.GC(ctx)
	require.True(t, isDropped.Load())
	require.NoError(t, err)
}

func TestNoSpareIsTouchedAfterTheDeadline(t *testing.T) {
	p, dir := newImagePool(t), sandbox.Dir(t)
	e, err := engine.New(p, nil)
	require.NoError(t, err)
	require.NoError(t, e.Mount(t.Context(), dir, engine.Request{Name: "data", Size: diskSize}))
	require.NoError(t, e.Unmount(t.Context(), dir))
	spares := sandbox.Spares(p.Dir())
	require.Len(t, spares, 1)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = e.GC(ended)
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, spares, sandbox.Spares(p.Dir()))

	_, err = e.GC(t.Context())
	require.NoError(t, err)
	require.Empty(t, sandbox.Spares(p.Dir()))
}

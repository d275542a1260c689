package kernel

import (
	"context"
	"io"
	"log"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/pool"
	"stowage/tests/sandbox"
)

// sharedStorage stands for a server of blank disks that one node at a time can
// open. The disks are real: they are the volumes of an image pool. Each request
// is atomic, and pause is called where another node's request can come in between.
type sharedStorage struct {
	images interface {
		backends.Backend
		backends.Grower
		backends.Cloner
	}
	dir   string
	pause func(step string)

	// noPrecondition makes it take a change of labels that is based on stale ones, as most clouds do.
	noPrecondition bool

	mutex   sync.Mutex
	holders map[string]int
}

func newSharedStorage(t *testing.T) *sharedStorage {
	log.SetOutput(io.Discard)
	p, err := pool.Parse([]byte("name: shared\n" + imagePool + "root: " + sandbox.Dir(t)))
	require.NoError(t, err)
	images, err := p.Backend(nil)
	require.NoError(t, err)
	s := &sharedStorage{dir: p.Dir(), pause: func(string) {}, holders: map[string]int{}}
	s.images = images.(interface {
		backends.Backend
		backends.Grower
		backends.Cloner
	})
	t.Cleanup(func() {
		if !t.Failed() {
			require.Empty(t, sandbox.Leftovers(t, s.dir))
		}
	})
	return s
}

// node is an engine, and the directory at which its pods mount.
type node struct {
	*engine.Engine
	dir string
}

func (s *sharedStorage) nodes(t *testing.T) (nodes [2]node) {
	for n := range nodes {
		kind := backends.Kind{Name: "shared", Reach: backends.OneNode, Block: true}
		kind.New = func(backends.Config) (backends.Backend, error) { return storageClient{s, n}, nil }
		p := pool.Pool{Name: "shared", Root: sandbox.Dir(t), Kind: kind, Timeout: pool.DefaultTimeout}
		e, err := engine.New(p, nil)
		require.NoError(t, err)
		nodes[n] = node{e, sandbox.Dir(t)}
		t.Cleanup(func() {
			if !t.Failed() {
				require.Empty(t, sandbox.Leftovers(t, p.Dir()))
			}
		})
	}
	return nodes
}

// storageClient is one node's backend.
type storageClient struct {
	*sharedStorage
	node int
}

// request pauses, and then has the storage to itself until its result is called.
func (c storageClient) request(step string) (done func()) {
	c.pause(step)
	c.mutex.Lock()
	return c.mutex.Unlock
}

func (c storageClient) checkFree(key string) error {
	if holder, held := c.holders[key]; held && holder != c.node {
		return backends.ErrInUse.Errorf("node %d has it", holder)
	}
	return nil
}

func (c storageClient) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	defer c.request("create")()
	if v, err := c.images.Lookup(ctx, s.Key); err == nil {
		return v, nil
	}
	v, err := c.images.Create(ctx, s)
	if err != nil {
		return v, err
	}
	v.Labels.Setup, v.Labels.FSID = backends.Blank, host.NewFilesystemID()
	if err := os.WriteFile(c.dir+"/volumes/"+s.Key+"/image", make([]byte, v.Size), 0); err != nil {
		return v, err
	}
	return v, c.images.Relabel(ctx, s.Key, v.Labels)
}

func (c storageClient) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	defer c.request("lookup")()
	return c.images.Lookup(ctx, key)
}

func (c storageClient) List(ctx context.Context) ([]backends.Volume, error) {
	defer c.request("list")()
	return c.images.List(ctx)
}

func (c storageClient) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return c.UpdateLabels(ctx, key, backends.Replace(l))
}

func (c storageClient) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	read, err := c.Lookup(ctx, key)
	if err != nil {
		return err
	}
	labels := read.Labels
	if err := change(&labels); err != nil || labels == read.Labels {
		return err
	}
	done := c.request("labels-read")
	if now, err := c.images.Lookup(ctx, key); err == nil && now.Labels != read.Labels && !c.noPrecondition {
		done()
		return c.UpdateLabels(ctx, key, change)
	}
	defer done()
	return c.images.Relabel(ctx, key, labels)
}

func (c storageClient) Delete(ctx context.Context, key string) error {
	defer c.request("delete")()
	if err := c.checkFree(key); err != nil {
		return err
	}
	return c.images.Delete(ctx, key)
}

func (c storageClient) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	defer c.request("open")()
	if err := c.checkFree(v.Key); err != nil {
		return backends.Source{}, err
	}
	source, err := c.images.Open(ctx, v)
	if err == nil {
		c.holders[v.Key] = c.node
	}
	return source, err
}

func (c storageClient) Close(ctx context.Context, key string) error {
	defer c.request("close")()
	if holder, held := c.holders[key]; !held || holder != c.node {
		return nil
	}
	delete(c.holders, key)
	return c.images.Close(ctx, key)
}

func (c storageClient) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	defer c.request("grow")()
	return c.images.Grow(ctx, v, size)
}

// Clone makes a draft, and gives it its name only if the engine's Hold succeeds.
func (c storageClient) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (v backends.Volume, err error) {
	draft := s
	draft.Key = backends.Key("draft", string(rune('0'+c.node)))
	err = from.Hold(func() error {
		defer c.request("clone")()
		// A server copies at one instant, which a filesystem that no pod is writing to allows too.
		_, err := c.images.Clone(ctx, backends.CloneSource{Volume: from.Volume, Progress: from.Progress, Hold: func(capture func() error) error { return capture() }}, draft)
		return err
	})
	defer c.request("publish")()
	defer c.images.Delete(ctx, draft.Key) //nolint:errcheck // a draft that stays fails the next clone
	if v, lookErr := c.images.Lookup(ctx, s.Key); err != nil || lookErr == nil {
		return v, err
	}
	if err := os.Rename(c.dir+"/volumes/"+draft.Key, c.dir+"/volumes/"+s.Key); err != nil {
		return v, err
	}
	return c.images.Lookup(ctx, s.Key)
}

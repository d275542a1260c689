//go:build !lite

package flocker

import (
	"cmp"
	"context"
	"net/http"
	"path/filepath"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/remote"
	"stowage/driver/host"
)

// lease stops a node's agent from giving up a dataset. Stowage's leases never expire, since no daemon runs that could
// renew them.
type lease struct {
	Dataset string   `json:"dataset_id"`
	Node    string   `json:"node_uuid"`
	Expires *float64 `json:"expires"`
}

func (c control) holder(ctx context.Context, id string) (node string, _ error) {
	leases, _, err := get[[]lease](ctx, c, leasesPath)
	if i := slices.IndexFunc(leases, func(l lease) bool { return l.Dataset == id }); i >= 0 {
		node = leases[i].Node
	}
	return node, err
}

func (c control) checkFree(ctx context.Context, id string) error {
	holder, err := c.holder(ctx, id)
	if holder == "" {
		return err
	}
	nodes, _ := c.nodes(ctx) // only to improve the message
	if i := slices.IndexFunc(nodes, func(n node) bool { return n.UUID == holder }); i >= 0 {
		holder += " at " + nodes[i].Host
	}
	return backends.ErrInUse.Errorf("the dataset %s is leased to the node %s, and is never taken from it; stop its pod there, or release the lease if that node is gone for good", id, holder)
}

// acquire takes the lease, and leaves node state only for one that Close must release. It refuses a lease that this
// node already holds without that state: leases are per node, so it may belong to another pool, or to another name for
// the same dataset.
func (b backend) acquire(ctx context.Context, c control, key string, wanted lease) error {
	state, resumed, err := b.states.Read(key)
	if err != nil {
		return err
	}
	if resumed && (state.ID != wanted.Dataset || state.Via != wanted.Node) {
		return backends.ErrConflict.Errorf("the volume is open here as dataset %s on node %s, but is now %s on %s; unmount it first", state.ID, state.Via, wanted.Dataset, wanted.Node)
	}
	if !resumed {
		if err := c.checkFree(ctx, wanted.Dataset); err != nil {
			return err
		}
		if err := b.states.Write(key, nodestate.State{ID: wanted.Dataset, Via: wanted.Node}); err != nil {
			return err
		}
	}
	response, err := c.Do(ctx, remote.Request{Method: http.MethodPost, Path: leasesPath, Body: wanted})
	if renewed := response.Status == http.StatusOK; response.Status == http.StatusConflict || renewed && !resumed {
		return cmp.Or(b.states.Remove(key), c.checkFree(ctx, wanted.Dataset), backends.ErrInUse.Errorf("the dataset %s was leased to another just now; try again", wanted.Dataset))
	}
	return err
}

// Open leases the dataset, moves it to this node and returns its directory. The lease comes first, because the service
// would accept a move of a leased dataset, and carry it out as soon as the other node's lease ended.
func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	c, err := b.connect()
	if err != nil {
		return backends.Source{}, err
	}
	here, err := c.thisNode(ctx)
	if err != nil {
		return backends.Source{}, err
	}
	d, err := c.find(ctx, cmp.Or(v.Existing, v.Key))
	if err != nil {
		return backends.Source{}, err
	}
	if err := b.acquire(ctx, c, v.Key, lease{Dataset: d.ID, Node: here}); err != nil {
		return backends.Source{}, err
	}
	host.Checkpoint("leased")
	dir, err := c.moveHere(ctx, d.ID, here)
	return backends.Source{Dir: dir}, err
}

// moveHere makes this node the primary of a dataset that it has leased, and returns the directory where the agent has
// mounted it.
func (c control) moveHere(ctx context.Context, id, here string) (dir string, err error) {
	// Read the dataset again: it could have been moved or deleted before the lease was taken.
	d, err := c.find(ctx, id)
	if err != nil {
		return "", err
	}
	if d.Primary != here {
		// Wait until the dataset exists. An agent that is assigned a dataset which it cannot see creates an empty one.
		if err := c.awaitCreation(ctx, id); err != nil {
			return "", err
		}
		if _, err := c.Do(ctx, remote.Request{Method: http.MethodPost, Path: datasetsPath + "/" + id, Body: dataset{Primary: here}}); err != nil {
			return "", err
		}
	}
	err = c.await(ctx, id, "given this node the", func(m manifestation) (bool, error) {
		if dir = m.Path; m.Primary != here {
			return false, nil
		}
		if !filepath.IsAbs(dir) || !strings.HasSuffix(dir, id) {
			return false, backends.ErrConflict.Errorf("Flocker says that dataset %s is at %s, which is not named after it; it is not mounted", id, backends.Quote(dir))
		}
		// The reported state lags, so ask the kernel. Data that a pod wrote to the unmounted directory would be lost.
		return host.IsMountPoint(dir)
	})
	return dir, err
}

// Close releases the lease, and leaves the dataset on this node. It first checks that the lease is this node's, since
// the service lets any client release any lease.
func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.states.Read(key)
	if open {
		err = b.release(ctx, lease{Dataset: state.ID, Node: state.Via})
	}
	if err != nil {
		return err
	}
	return b.states.Remove(key)
}

func (b backend) release(ctx context.Context, ours lease) error {
	c, err := b.connect()
	if err != nil {
		return err
	}
	if holder, err := c.holder(ctx, ours.Dataset); holder != ours.Node {
		return err
	}
	_, err = c.Do(ctx, remote.Request{Method: http.MethodDelete, Path: leasesPath + "/" + ours.Dataset})
	return err
}

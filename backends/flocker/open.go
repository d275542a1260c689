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

// lease keeps a node's agent from giving a dataset up. Ours never expire,
// since nothing runs that could renew them.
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
	nodes, _ := c.nodes(ctx) // only for the message
	if i := slices.IndexFunc(nodes, func(n node) bool { return n.UUID == holder }); i >= 0 {
		holder += " at " + nodes[i].Host
	}
	return backends.ErrInUse.Errorf("the dataset %s is leased to the node %s, and is never taken from it; stop its pod there, or release the lease if that node is gone for good", id, holder)
}

// acquire leaves a state only for a lease that Close is to release. A lease
// belongs to a whole node, so one that is there already may be another pool's,
// or that of another name for the same dataset.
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
	answer, err := c.Do(ctx, remote.Request{Method: http.MethodPost, Path: leasesPath, Body: wanted})
	if renewed := answer.Status == http.StatusOK; answer.Status == http.StatusConflict || renewed && !resumed {
		return cmp.Or(b.states.Remove(key), c.checkFree(ctx, wanted.Dataset), backends.ErrInUse.Errorf("the dataset %s was leased to another just now; try again", wanted.Dataset))
	}
	return err
}

// Open takes the lease before it asks for a move. The service would note the
// move regardless, and make it as soon as the other node's lease ended.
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
	dir, err := c.bring(ctx, d.ID, here)
	return backends.Source{Dir: dir}, err
}

// bring returns where the agent has mounted a dataset that is leased to this node.
func (c control) bring(ctx context.Context, id, here string) (dir string, err error) {
	// Until the lease, it could have been moved or deleted.
	d, err := c.find(ctx, id)
	if err != nil {
		return "", err
	}
	if d.Primary != here {
		// An agent that is given a dataset which it cannot see makes an empty one.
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
		// The state lags, and what a pod wrote to the bare directory would be lost.
		return host.IsMountPoint(dir)
	})
	return dir, err
}

// Close leaves the dataset on this node. It checks whose the lease is, since
// the service lets anybody release any.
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

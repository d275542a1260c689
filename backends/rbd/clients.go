package rbd

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"stowage/backends"
	"stowage/backends/internal/remote"
	"stowage/driver/host"
)

const (
	// clientsAttribute, on the fence's object, has the cookie of the fence's last holder and then
	// the addresses of its Ceph clients. They are recorded because Ceph stops listing a client
	// that has gone silent, though it may yet wake up and write.
	clientsAttribute = "stowage.clients"

	// watchTimeout is safely more than the 30 seconds after which Ceph stops listing a silent client.
	watchTimeout = 45 * time.Second

	// blocklistSeconds is five years. With Ceph's default, a dead node could write again after an hour.
	blocklistSeconds = "157680000"
)

// watchers returns the addresses of the clients that have the image open, other than mirror daemons.
func (i image) watchers(ctx context.Context) (addresses []string, err error) {
	status, err := decodeJSON[struct{ Watchers []struct{ Address string } }](i.rbd(ctx, "status", "--format=json", i.name))
	if err != nil {
		return nil, err
	}
	for _, watcher := range status.Watchers {
		addresses = append(addresses, watcher.Address)
	}
	return i.withoutMirrors(ctx, addresses)
}

// withoutMirrors leaves out rbd-mirror, which has a mirrored image open only to read it.
// Like librbd, it knows that daemon by its watch on the pool's object rbd_mirroring.
func (i image) withoutMirrors(ctx context.Context, addresses []string) ([]string, error) {
	if len(addresses) == 0 {
		return nil, nil
	}
	mirrors, err := i.rados(ctx, "listwatchers", "rbd_mirroring")
	if err != nil && !isAbsent(err) {
		return nil, err
	}
	return slices.DeleteFunc(addresses, func(address string) bool { return strings.Contains(string(mirrors), "watcher="+address+" ") }), nil
}

// registerClients records this node's Ceph clients, so that a later Evict knows whom to blocklist.
// It then checks that this node still has the fence, since an earlier Evict would have missed them.
func (i image) registerClients(ctx context.Context) error {
	addresses, err := i.watchers(ctx)
	if err != nil {
		return err
	}
	if len(addresses) == 0 {
		return backends.ErrInUse.Errorf("this node's client has lost image %s, as after a takeover; stop the pods here that use it, and try again", i.name)
	}
	cookie, err := i.cookie(ctx)
	if err != nil {
		return err
	}
	if _, err := i.rados(ctx, "setxattr", i.fenceObject(), clientsAttribute, cookie+" "+strings.Join(addresses, " ")); err != nil {
		return err
	}
	if _, isUs, err := i.holder(ctx); isUs || err != nil {
		return err
	}
	return backends.ErrInUse.Errorf("the volume was taken over just now; try again")
}

func (i image) registeredClients(ctx context.Context) (cookie string, addresses []string, err error) {
	text, err := i.rados(ctx, "getxattr", i.fenceObject(), clientsAttribute)
	if isAbsent(err) {
		return "", nil, nil
	}
	cookie, rest, _ := strings.Cut(string(text), " ")
	return cookie, strings.Fields(rest), err
}

// waitForDeadClients reports whether the image has lost its last watcher. It waits
// only for the registered clients of the last node that had the fence, which must have
// died without closing the image. It blocklists none, since one may be an admin's tool.
func (i image) waitForDeadClients(ctx context.Context) bool {
	_, registered, err := i.registeredClients(ctx)
	if err != nil {
		return false
	}
	isUnregistered := func(address string) bool { return !slices.Contains(registered, address) }
	waiting, cancel := context.WithTimeout(ctx, watchTimeout)
	defer cancel()
	var watchers []string
	err = remote.Until(waiting, func() (done bool, err error) {
		watchers, err = i.watchers(ctx)
		return len(watchers) == 0 || slices.ContainsFunc(watchers, isUnregistered), err
	})
	return err == nil && len(watchers) == 0
}

func (b backend) Evict(ctx context.Context, v backends.Volume) (string, error) {
	i := b.imageOf(v)
	h, isUs, err := i.holder(ctx)
	if err != nil || h.Cookie == "" {
		return "", err
	}
	if isUs {
		return "", backends.ErrInUse.Errorf("this node has the volume itself; detach it instead")
	}
	watchers, err := i.watchers(ctx)
	if err != nil {
		return "", err
	}
	if err := i.blocklist(ctx, h, watchers); err != nil {
		return "", err
	}
	host.Checkpoint("blocklisted")
	if err := i.breakFence(ctx, h); err != nil {
		return "", err
	}
	// The holder may have registered another client since the first pass.
	return h.node(), i.blocklist(ctx, h, nil)
}

// blocklist cuts off the given addresses, and the clients that the holder has registered.
func (i image) blocklist(ctx context.Context, h holder, addresses []string) error {
	cookie, registered, err := i.registeredClients(ctx)
	if err != nil {
		return err
	}
	if cookie == h.Cookie {
		// The first release registered mirror daemons too.
		if registered, err = i.withoutMirrors(ctx, registered); err != nil {
			return err
		}
		addresses = append(addresses, registered...)
	}
	slices.Sort(addresses)
	for _, address := range slices.Compact(addresses) {
		if _, err := i.run(ctx, "ceph", "osd", "blocklist", "add", address, blocklistSeconds); err != nil {
			return fmt.Errorf("blocklisting %s of node %s: %w", address, h.node(), err)
		}
	}
	return nil
}

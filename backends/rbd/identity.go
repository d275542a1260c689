package rbd

import "context"

// PoolID stores the pool's identity as the cookie of a lock that is never released.
// Taking a lock is the only write with which the rados program cannot replace an earlier value.
func (b backend) PoolID(ctx context.Context, proposal string) (string, error) {
	i, object := b.image("", ""), "stowage_pool."+b.Pool
	if proposal != "" {
		if _, err := i.rados(ctx, "lock", "get", object, lockName, "--lock-cookie", proposal); !isLocked(err) {
			return proposal, err
		}
	}
	h, err := i.locker(ctx, object, lockName)
	return h.Cookie, err
}

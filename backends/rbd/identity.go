package rbd

import "context"

// PoolID keeps the identity as the cookie of a lock that is never released,
// since that is the one value that rados can write only if there is none.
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

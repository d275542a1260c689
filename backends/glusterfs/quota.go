package glusterfs

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// The gluster command sets a quota only on a member of the trusted pool, which
// nodes seldom are. It does so by writing an attribute through a client with
// this pid, and so do we. The names are those of GlusterFS's libglusterfs.
const (
	quotaClientFlag = "--client-pid=-5" // GF_CLIENT_PID_QUOTA_MOUNT
	limitAttribute  = "trusted.glusterfs.quota.limit-set"
	usageAttribute  = "trusted.glusterfs.quota.size"

	defaultSoftLimit = math.MaxUint64
)

func (b backend) EnforcesSize(string) bool { return b.fs.hasQuotas() }

func (f filesystem) hasQuotas() bool { return f.Settings["quota"] == "true" }

func (f filesystem) Limit(dir string, size int64) error {
	if !f.hasQuotas() {
		return nil
	}
	limit := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(size)), defaultSoftLimit)
	err := unix.Setxattr(dir, limitAttribute, limit, 0)
	if err == nil {
		err = awaitUsage(dir) // the limit is accepted even where nothing counts, but then there is no usage
	}
	if err != nil {
		return backends.ErrUnavailable.Errorf("cannot set a quota (%w); run `gluster volume quota %s enable` on a server, or set quota: false in the pool", err, f.Settings["volume"])
	}
	return nil
}

// awaitUsage waits for a directory's usage attribute, which a brick writes only after it has answered the mkdir.
func awaitUsage(dir string) (err error) {
	const timeout = 5 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	_ = host.Poll(ctx, func() (bool, error) { // the last attempt's error says more than a timeout
		_, err = unix.Getxattr(dir, usageAttribute, make([]byte, 64))
		return !errors.Is(err, unix.ENODATA), nil
	})
	return err
}

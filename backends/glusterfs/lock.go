package glusterfs

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// lock excludes other nodes from one volume. The servers drop it if we die.
func (s store) lock(ctx context.Context, key string) (unlock func(), err error) {
	if err := host.MakeDir(s.dir); err != nil {
		return nil, err
	}
	f, err := host.OpenNoFollow(filepath.Join(s.dir, "lock"), os.O_RDWR|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	region := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(crc32.ChecksumIEEE([]byte(key))), Len: 1}
	err = host.Poll(ctx, func() (bool, error) {
		err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &region)
		if errors.Is(err, unix.EAGAIN) {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("waiting for another node to finish with the volume: %w", err)
	}
	return func() { f.Close() }, nil
}

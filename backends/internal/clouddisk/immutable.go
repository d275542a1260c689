package clouddisk

import (
	"bytes"
	"context"
	"log"
	"os"

	"stowage/backends"
	"stowage/backends/internal/finder"
	"stowage/backends/internal/immutable"
	"stowage/driver/host"
)

// immutableBackend is the backend of a cloud that cannot change a disk. Its tags
// name the filesystem that the disk is to have, and only the disk can tell
// whether it has it yet.
type immutableBackend struct{ backend }

func (b immutableBackend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.do(ctx, backends.Volume{Key: key}, func(s session) error {
		d, err := s.disk(ctx)
		if err != nil {
			return err
		}
		has, err := d.labels()
		if err != nil {
			return err
		}
		return immutable.Relabel(has, l)
	})
}

// Attach refuses what the controller manager could never detach, since it
// would then give only the name of a PV, of which the disk can have no note.
func (b immutableBackend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	if v.Existing != "" && b.config.ControllerAttaches {
		return "", backends.ErrInvalid.Errorf("a controller cannot attach existing %s disks; use a pool with `attach: node` for this PersistentVolume", b.service.Name)
	}
	return b.backend.Attach(ctx, v, node)
}

// observeSetup looks at a disk that this instance holds. Formatting has the
// engine make the filesystem with the UUID in the tags. Ready never leads to
// mkfs, and neither does Blank, which the engine refuses for a volume that counts as mounted.
func (s session) observeSetup(ctx context.Context, d Disk) (backends.InitState, error) {
	address, err := s.Address(ctx, d)
	if err != nil {
		return backends.Blank, err
	}
	// The device may be yet to appear, or hidden from this container. After Open it is neither.
	path, _ := finder.Find(address)
	device, _ := os.Open(path)
	if device == nil {
		return backends.Blank, nil
	}
	defer device.Close()
	switch unused, err := isUnused(ctx, device, d.Size); {
	case err != nil:
		// Not the lookup's failure, or a disk that cannot be read could never be detached.
		log.Printf("cannot tell whether %s is blank: %v", path, err)
		return backends.Blank, nil
	case unused:
		return backends.Formatting, nil
	}
	return backends.Ready, nil
}

// isUnused asks more than that the disk's ends are blank, since no label vouches
// for it. A filesystem that has lost both still has spare superblocks: ext4 at
// 128 MiB, and xfs at each quarter.
func isUnused(ctx context.Context, device *os.File, size int64) (bool, error) {
	sample := make([]byte, backends.MiB)
	for _, offset := range []int64{0, min(128*backends.MiB, size/2), size / 4, size / 2, size / 4 * 3} {
		if _, err := device.ReadAt(sample, offset); err != nil || bytes.Count(sample, []byte{0}) != len(sample) {
			return false, err
		}
	}
	return host.IsBlank(ctx, device)
}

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

// immutableBackend is the backend for a cloud that cannot modify a disk. The tags name the filesystem that the disk
// should have, but only the disk's contents show whether it has been formatted yet.
type immutableBackend struct{ backend }

// It overrides Attach, and must still be an Attacher.
var _ backends.Attacher = immutableBackend{}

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

// Attach refuses a pre-provisioned disk in a pool with `attach: controller`. The controller manager passes only the
// PV's name to detach, and an immutable disk cannot store that as an alias, so it could never be detached.
func (b immutableBackend) Attach(ctx context.Context, v backends.Volume, node string) (string, error) {
	if v.Existing != "" && b.config.ControllerAttaches {
		return "", backends.ErrInvalid.Errorf("a controller cannot attach existing %s disks; use a pool with `attach: node` for this PersistentVolume", b.service.Name)
	}
	return b.backend.Attach(ctx, v, node)
}

// probeInitState derives the InitState of a disk attached to this instance from its contents.
//
// It returns Formatting for an unused disk, which makes the engine run mkfs with the UUID from the tags. It returns
// Ready for a used disk, and Blank if it cannot tell. Neither of those leads to mkfs: the engine refuses Blank for a
// volume whose labels say Mounted, as immutable labels always do.
func (s session) probeInitState(ctx context.Context, d Disk) (backends.InitState, error) {
	address, err := s.Address(ctx, d)
	if err != nil {
		return backends.Blank, err
	}
	// The device may not have appeared yet, or may be hidden from this container. After Open it is always visible.
	path, _ := finder.Find(address)
	device, _ := os.Open(path)
	if device == nil {
		return backends.Blank, nil
	}
	defer device.Close()
	switch unused, err := isUnused(ctx, device, d.Size); {
	case err != nil:
		// Do not fail the lookup, or an unreadable disk could never be detached.
		log.Printf("cannot tell whether %s is blank: %v", path, err)
		return backends.Blank, nil
	case unused:
		return backends.Formatting, nil
	}
	return backends.Ready, nil
}

// isUnused reports whether the device has never been written. It is stricter than host.IsBlank, which checks the two
// ends, because no label confirms that this disk is new. It also samples where backup superblocks lie: at 128 MiB for
// ext4, and at each quarter for xfs.
func isUnused(ctx context.Context, device *os.File, size int64) (bool, error) {
	sample := make([]byte, backends.MiB)
	for _, offset := range []int64{0, min(128*backends.MiB, size/2), size / 4, size / 2, size / 4 * 3} {
		if _, err := device.ReadAt(sample, offset); err != nil || bytes.Count(sample, []byte{0}) != len(sample) {
			return false, err
		}
	}
	return host.IsBlank(ctx, device)
}

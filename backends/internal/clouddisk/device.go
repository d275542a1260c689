package clouddisk

import (
	"context"
	"errors"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/finder"
	"stowage/driver/host"
)

// deviceRecordsDir records the device of each open disk that is identified by its LUN. It is on a tmpfs, since device
// names do not survive a reboot.
const deviceRecordsDir = "/run/stowage-devices"

func (s session) device(ctx context.Context, d Disk) (string, finder.Address, error) {
	address, err := s.Address(ctx, d)
	if err != nil {
		return "", address, err
	}
	device, err := finder.Await(ctx, address, d.Size)
	return device, address, err
}

// dropDevice removes the device of a disk that is about to be detached from this machine. It returns ErrInUse if the
// device is mounted in any mount namespace.
func (s session) dropDevice(ctx context.Context, d Disk) error {
	address, err := s.Address(ctx, d)
	if err != nil {
		return err
	}
	device, err := finder.Find(address)
	if device == "" {
		return err
	}
	if busy := forgetUnlessBusy(device); busy {
		return backends.ErrInUse.Errorf("%s is still mounted, perhaps in a container; it is detached once that ends", device)
	}
	return nil
}

// forgetUnlessBusy removes an idle device from the kernel, and reports whether it was busy instead. It leaves a device
// that is missing from this container's /dev, because it cannot tell whether that is idle.
func forgetUnlessBusy(device string) (busy bool) {
	busy, err := host.IsDeviceBusy(device)
	if !busy && !errors.Is(err, fs.ErrNotExist) {
		finder.Forget(device)
	}
	return busy
}

func (b backend) deviceRecordPath(key string) string {
	return filepath.Join(deviceRecordsDir, backends.Key(b.config.Dir, key))
}

// recordDevice records the device of a disk that is identified only by its LUN. The next disk will reuse that LUN, so a
// stale device must not remain. Another machine may do the detach, which makes Close this machine's last chance to
// remove the device.
func (b backend) recordDevice(key, device string) {
	if err := errors.Join(host.MakeDir(deviceRecordsDir), os.WriteFile(b.deviceRecordPath(key), []byte(device+" "+finder.Generation(device)), 0o600)); err != nil {
		log.Printf("%s will be left to the kernel: %v", device, err)
	}
}

// dropRecordedDevice removes the device that recordDevice recorded, unless it is busy or its name now belongs to a
// newer device.
func (b backend) dropRecordedDevice(key string) error {
	record, err := os.ReadFile(b.deviceRecordPath(key))
	if err != nil {
		return host.IgnoreMissing(err)
	}
	if device, generation, _ := strings.Cut(string(record), " "); generation != "" && generation == finder.Generation(device) {
		if busy := forgetUnlessBusy(device); busy {
			return nil
		}
	}
	return os.Remove(b.deviceRecordPath(key))
}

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

// notesDir is in memory, since a device's name means nothing after a reboot.
const notesDir = "/run/stowage-devices"

func (s session) device(ctx context.Context, d Disk) (string, finder.Address, error) {
	address, err := s.Address(ctx, d)
	if err != nil {
		return "", address, err
	}
	device, err := finder.Await(ctx, address, d.Size)
	return device, address, err
}

// dropDevice takes a disk that is about to be detached from this machine's kernel,
// unless it is mounted, in whatever mount namespace.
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

// forgetUnlessBusy also leaves a device that is missing from this container's /dev, where nothing says whether it is idle.
func forgetUnlessBusy(device string) (busy bool) {
	busy, err := host.IsDeviceBusy(device)
	if !busy && !errors.Is(err, fs.ErrNotExist) {
		finder.Forget(device)
	}
	return busy
}

func (b backend) notePath(key string) string {
	return filepath.Join(notesDir, backends.Key(b.config.Dir, key))
}

// noteDevice is for a disk that is known only by its LUN, which the next disk will get. Another
// machine may be the one to detach it, so Close is this machine's last chance to drop the device.
func (b backend) noteDevice(key, device string) {
	if err := errors.Join(host.MakeDir(notesDir), os.WriteFile(b.notePath(key), []byte(device+" "+finder.Generation(device)), 0o600)); err != nil {
		log.Printf("%s will be left to the kernel: %v", device, err)
	}
}

// dropNotedDevice leaves alone a later device that has taken the name.
func (b backend) dropNotedDevice(key string) error {
	note, err := os.ReadFile(b.notePath(key))
	if err != nil {
		return host.IgnoreMissing(err)
	}
	if device, generation, _ := strings.Cut(string(note), " "); generation != "" && generation == finder.Generation(device) {
		if busy := forgetUnlessBusy(device); busy {
			return nil
		}
	}
	return os.Remove(b.notePath(key))
}

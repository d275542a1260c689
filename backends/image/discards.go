package image

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// A loop device turns a discard into a hole in the image, which frees space that was reserved. So the device is told
// to refuse discards. Where that is not possible, gc allocates the holes again.

const sysBlock = "/sys/block"

// refuseDiscards stops fstrim from punching the reservation out of the image.
func refuseDiscards(l host.Loop) error {
	setting := filepath.Join(sysBlock, filepath.Base(l.Name()), "queue/discard_max_bytes")
	// On recent kernels a write to the setting freezes the device's queue, even if it changes nothing. A spare has the
	// setting already.
	if limit, err := os.ReadFile(setting); err != nil || strings.TrimSpace(string(limit)) == "0" {
		return err
	}
	if err := os.WriteFile(setting, []byte("0"), 0); !errors.Is(err, unix.EROFS) || !isSysReadOnly() {
		return err
	}
	return nil
}

// isSysReadOnly reports whether /sys is read-only, as it is in most containers.
func isSysReadOnly() bool {
	readOnly, _ := host.IsReadOnly(sysBlock)
	return readOnly
}

func (b backend) examineDiscards() []backends.Finding {
	var cause string
	switch {
	case b.thin:
		return nil
	case isSysReadOnly():
		cause = "/sys is read-only"
	case !host.KernelIsAtLeast(5, 19):
		cause = "Linux is older than 5.19"
	default:
		return nil
	}
	return []backends.Finding{{
		Check: "discards", Subject: b.Dir, Severity: backends.Warning,
		Problem: cause + ", so loop devices cannot refuse discards, and fstrim frees a volume's reserved space until the next gc",
		Remedy:  "keep fstrim from the volumes, as with `systemctl disable --now fstrim.timer`",
	}}
}

func (b backend) Reserve(ctx context.Context, key string) error {
	var stat unix.Stat_t
	if b.thin || unix.Lstat(b.Path(key, imageFile), &stat) != nil || stat.Blocks*statBlockSize >= stat.Size {
		return nil // a missing image is for doctor to report
	}
	image, _, err := b.openIntact(key, os.O_RDWR)
	if err != nil {
		return err
	}
	defer image.Close()
	return b.restoreReservation(ctx, image)
}

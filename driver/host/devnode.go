package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A container's /dev is a copy of the node's, made when the container started. The kernel does not add or remove device
// files there, so the functions in this file do that for Stowage's own devices.

func sysDir(device string) string { return filepath.Join("/sys/block", filepath.Base(device)) }

// openDevice opens a device that exists in the kernel, and first creates its device file if that is missing.
func openDevice(path string) (*os.File, error) {
	if f, err := os.OpenFile(path, os.O_RDWR, 0); !errors.Is(err, fs.ErrNotExist) {
		return f, err
	}
	numbers, err := os.ReadFile(filepath.Join(sysDir(path), "dev"))
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(numbers), "%d:%d", &major, &minor); err != nil {
		return nil, fmt.Errorf("reading the numbers of %s: %w", path, err)
	}
	if err := unix.Mknod(path, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor))); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &fs.PathError{Op: "mknod", Path: path, Err: err}
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// removeStaleFile removes the file of a device that the kernel no longer has, because opening it would create the
// device again.
func removeStaleFile(path string) {
	if _, err := os.Lstat(path); err != nil {
		return
	}
	if _, err := os.Lstat(sysDir(path)); errors.Is(err, fs.ErrNotExist) {
		// If the file stays, it is still correct for the next device with this number.
		_ = os.Remove(path)
	}
}

// Package losetup takes the place of the package with which openstorage sets up
// loop devices. That one does not notice when another process takes the free
// device first, and the server would then format or mount a stranger's.
package losetup

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
)

// ClrFd is the kernel's LOOP_CLR_FD.
const ClrFd = 0x4c01

// Device is a loop device's path.
type Device string

// Attach gives a file a device.
func Attach(file string, offset uint64, readOnly bool) (Device, error) {
	if offset != 0 || readOnly {
		return "", errors.ErrUnsupported
	}
	path, err := losetup("--find", "--show", file)
	return Device(path), err
}

// Path is below /dev.
func (d Device) Path() string { return string(d) }

// Detach frees the device.
func (d Device) Detach() error {
	_, err := losetup("--detach", d.Path())
	return err
}

func losetup(args ...string) (string, error) {
	output, err := exec.Command("losetup", args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("losetup: %w: %s", err, output)
	}
	return strings.TrimSpace(string(output)), nil
}

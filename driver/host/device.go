package host

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// PublishDevice bind-mounts the device file node onto the file at path, which it creates if necessary.
func PublishDevice(node, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	f, err := OpenNoFollow(path, os.O_RDONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	f.Close()
	return mount(node, path, "", unix.MS_BIND, "")
}

// readDeviceAttribute reads a sysfs attribute of the block device at path.
func readDeviceAttribute(path, name string) (string, error) {
	number, err := DeviceAt(path)
	if err != nil {
		return "", err
	}
	text, err := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/%s", unix.Major(number), unix.Minor(number), name))
	return strings.TrimSpace(string(text)), err
}

// IsDeviceReadOnly reports whether the block device at path is read-only. It reads sysfs, and does not open the device.
func IsDeviceReadOnly(path string) (bool, error) {
	flag, err := readDeviceAttribute(path, "ro")
	return flag == "1", err
}

// DeviceSize returns the size in bytes of the block device at path. It reads sysfs, and does not open the device.
func DeviceSize(path string) (size int64, err error) {
	const sector = 512
	text, err := readDeviceAttribute(path, "size")
	if err == nil {
		_, err = fmt.Sscan(text, &size)
	}
	return size * sector, err
}

// ProbeDevice checks that a device works by reading its first page with direct I/O. It blocks if the device does.
func ProbeDevice(path string) error {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	// Direct I/O needs an aligned buffer, which mmap provides.
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(page) //nolint:errcheck // it fails only for memory that is not mapped
	if _, err = f.Read(page); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s has lost its storage", path)
	}
	return err
}

// WatchWrites returns a function that reports whether anything may have been written to a device since WatchWrites was
// called.
func WatchWrites(path string) (wasWritten func() bool) {
	before := countWrites(path)
	return func() bool {
		// Read the writes in flight before the counters, so that a write that completes in between is not missed.
		inFlight, _ := readDeviceAttribute(path, "inflight")
		return !strings.HasSuffix(inFlight, " 0") || before == "" || countWrites(path) != before
	}
}

// countWrites returns a device's counters of sectors written and discarded, or "" if the kernel does not keep them.
func countWrites(path string) string {
	const written, discarded = 6, 13 // see the kernel's Documentation/block/stat.rst
	isCounting, _ := readDeviceAttribute(path, "queue/iostats")
	text, _ := readDeviceAttribute(path, "stat")
	fields := strings.Fields(text)
	if isCounting != "1" || len(fields) <= discarded {
		return ""
	}
	return fields[written] + " " + fields[discarded]
}

package host

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strconv"

	mountutils "k8s.io/mount-utils"

	"stowage/backends"
)

// Disk is a device or an image file that is about to get a filesystem.
type Disk struct {
	Path string
	Size int64

	// ID, if set, is the UUID that the filesystem is to have.
	ID string

	// SectorSize, if set, is that of the device through which it will be mounted.
	SectorSize int

	// Zeroed promises that it reads as zero throughout.
	Zeroed bool
}

// Format overwrites the disk with a filesystem. The caller must have proved
// that the disk holds nobody's data.
func Format(ctx context.Context, disk Disk, fsType string) error {
	mkfs := Command{Name: "mkfs.ext4", Args: ext4Arguments(disk)}
	if fsType == "xfs" {
		mkfs = Command{Name: "mkfs.xfs", Args: xfsArguments(disk)}
	}
	_, err := mkfs.Run(ctx)
	return err
}

// Both argument lists turn discarding off, since it would undo a reservation.

func ext4Arguments(disk Disk) []string {
	extended := "nodiscard"
	if disk.Zeroed {
		extended += ",lazy_itable_init=1,lazy_journal_init=1"
	}
	args := []string{"-q", "-F", "-m", "0", "-E", extended}
	if disk.ID != "" {
		args = append(args, "-U", disk.ID)
	}
	// Left to itself, mkfs gives a disk below 512 MiB small blocks and four
	// times the inodes, which it keeps however far it grows. Only the very
	// smallest need that, or the journal would take most of them.
	if disk.Size >= 32*backends.MiB || disk.SectorSize > 1024 {
		args = append(args, "-T", "default", "-b", "4096")
	}
	return append(args, disk.Path)
}

func xfsArguments(disk Disk) []string {
	args := []string{"-q", "-f", "-K"}
	if disk.ID != "" {
		args = append(args, "-m", "uuid="+disk.ID)
	}
	if disk.SectorSize > 0 {
		args = append(args, "-s", "size="+strconv.Itoa(disk.SectorSize))
	}
	return append(args, disk.Path)
}

// IsBlank looks for positive evidence that a device holds nothing. blkid
// alone is none: it says the same of a blank disk, a damaged one and a missing one.
func IsBlank(ctx context.Context, device *os.File) (bool, error) {
	size, err := device.Seek(0, io.SeekEnd)
	if err != nil {
		return false, err
	}
	edge := make([]byte, backends.MiB)
	for _, offset := range []int64{0, size - backends.MiB} {
		if _, err := device.ReadAt(edge, offset); err != nil {
			return false, fmt.Errorf("probing %s: %w", device.Name(), err)
		}
		if bytes.Count(edge, []byte{0}) != len(edge) {
			return false, nil
		}
	}
	runner := newLibraryRunner(ctx)
	signature, err := (&mountutils.SafeFormatAndMount{Exec: runner}).GetDiskFormat(device.Name())
	if err != nil {
		return false, cmp.Or(runner.failure, err)
	}
	return signature == "", nil
}

// CheckExt4 makes the repairs that need no person, on an unmounted device.
func CheckExt4(ctx context.Context, device string) error {
	// The status is a mask. These bits say that errors were found and mended.
	const mended = 1 | 2
	_, err := Command{Name: "e2fsck", Args: []string{"-f", "-p", device}, mustFinish: true}.Run(ctx)
	switch status := ExitStatus(err); {
	case status < 0:
		return err
	case status&^mended != 0:
		return backends.ErrConflict.Errorf("the filesystem needs a repair that is not safe to make unattended; attach the volume, copy the device and run e2fsck on it: %w", err)
	}
	return nil
}

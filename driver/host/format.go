package host

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
)

// Disk is a device or an image file that is about to get a filesystem.
type Disk struct {
	Path string
	Size int64

	// ID, if set, is the UUID that the filesystem is to have.
	ID string

	// SectorSize, if set, is the sector size of the device through which the filesystem will be mounted.
	SectorSize int

	// BytesPerInode, if set, is passed to mkfs.ext4 as -i.
	BytesPerInode int64

	// Zeroed promises that the whole disk reads as zeros, so that mkfs need not clear it.
	Zeroed bool
}

// Format overwrites the disk with a filesystem that Linux 5.8 can mount. The
// caller must have proved that the disk holds nobody's data.
func Format(ctx context.Context, disk Disk, fsType string) error {
	if fsType == backends.RawBlock {
		return backends.ErrInvalid.Errorf("a raw block volume is never formatted, and this backend cannot make a volume without a filesystem")
	}
	mkfs := Command{Name: "mkfs.ext4", Args: ext4Arguments(disk)}
	if fsType == "xfs" {
		version, err := Command{Name: "mkfs.xfs", Args: []string{"-V"}}.Run(ctx)
		if err != nil {
			return err
		}
		mkfs = Command{Name: "mkfs.xfs", Args: xfsArguments(disk, string(version))}
	}
	if _, err := mkfs.Run(ctx); err != nil {
		return err
	}
	made, err := os.Open(disk.Path)
	if err != nil {
		return err
	}
	defer made.Close()
	switch super, err := ReadSuperblock(made); {
	case err != nil:
		return err
	case "mkfs."+super.FSType != mkfs.Name || super.Unfinished || disk.ID != "" && super.ID != disk.ID:
		return fmt.Errorf("%s reported success, but has not made the filesystem; check the node's copy of it", mkfs.Name)
	case super.hasNewFeatures:
		return backends.ErrUnavailable.Errorf("this mkfs.xfs turns on a feature that older kernels refuse, and that Stowage does not know; upgrade Stowage, or use ext4")
	}
	return nil
}

// ext4Features replace the features in the node's mke2fs.conf. They have meta_bg instead of resize_inode, so that the
// filesystem can grow by any factor without moving data.
const ext4Features = "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,meta_bg," +
	"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

// ext4Arguments returns the arguments of mkfs.ext4. Like xfsArguments it turns discarding off, because that would free
// the blocks that have been reserved for the volume.

func ext4Arguments(disk Disk) []string {
	extended := "nodiscard"
	if disk.Zeroed {
		extended += ",lazy_itable_init=1,lazy_journal_init=1"
	}
	args := []string{"-q", "-F", "-m", "0", "-E", extended, "-O", ext4Features, "-I", "256"}
	if disk.ID != "" {
		args = append(args, "-U", disk.ID)
	}
	if disk.BytesPerInode > 0 {
		args = append(args, "-i", strconv.FormatInt(disk.BytesPerInode, 10))
	}
	// By default, mkfs gives a disk below 512 MiB small blocks and four times as many inodes, and the filesystem keeps
	// both however far it grows. Only the very smallest disks need small blocks, without which the journal would fill
	// most of them.
	if disk.Size >= 32*backends.MiB || disk.SectorSize > 1024 {
		args = append(args, "-T", "default", "-b", "4096")
	}
	return append(args, disk.Path)
}

// newXFSFeatures are the xfs features that Linux 5.8 lacks, each with the first version of mkfs.xfs that has it. An
// earlier mkfs.xfs rejects even the option that turns the feature off.
var newXFSFeatures = []struct {
	since        []int
	flag, option string
}{
	{[]int{5, 10}, "-m", "bigtime=0"},
	{[]int{5, 10}, "-m", "inobtcount=0"},
	{[]int{5, 19}, "-i", "nrext64=0"},
	{[]int{6, 10}, "-i", "exchange=0"},
	{[]int{6, 10}, "-n", "parent=0"},
	{[]int{6, 13}, "-m", "metadir=0"},
}

func xfsArguments(disk Disk, versionText string) []string {
	args := []string{"-q", "-f", "-K", "-m", "crc=1,finobt=1,reflink=1,rmapbt=0", "-i", "sparse=1"}
	var major, minor int
	_, _ = fmt.Sscanf(versionText, "mkfs.xfs version %d.%d", &major, &minor) // Format verifies the resulting features
	for _, feature := range newXFSFeatures {
		if slices.Compare([]int{major, minor}, feature.since) >= 0 {
			args = append(args, feature.flag, feature.option)
		}
	}
	if disk.ID != "" {
		args = append(args, "-m", "uuid="+disk.ID)
	}
	if disk.SectorSize > 0 {
		args = append(args, "-s", "size="+strconv.Itoa(disk.SectorSize))
	}
	return append(args, disk.Path)
}

// IsBlank reports whether a device reads as zeros in its first and last MiB, and has no signature that blkid knows.
// blkid alone is not enough, because it gives the same answer for a blank disk, a damaged one and a missing one.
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
	signature, err := Signature(ctx, device.Name())
	return signature == "" && err == nil, err
}

// Signature returns the type of filesystem, partition table or other content that blkid finds on a device, or "" if it
// finds none.
func Signature(ctx context.Context, device string) (string, error) {
	const nothingFound = 2
	found, err := Command{Name: "blkid", Args: []string{"-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "value", device}}.Run(ctx)
	if ExitStatus(err) == nothingFound {
		return "", nil
	}
	return strings.Join(strings.Fields(string(found)), " "), err
}

package host

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io"

	"stowage/backends"
)

// Superblock holds the fields of an ext4 or xfs superblock that Stowage uses.
type Superblock struct {
	// FSType is "ext4", "xfs", or empty for anything else.
	FSType    string
	ID        string
	BlockSize int64
	Size      int64

	// Used is the bytes in use as of the last unmount.
	Used int64

	// Inodes is also as of the last unmount. It is zero for xfs, which has no fixed number of them.
	Inodes backends.Inodes

	// NeedsCheck is set for an ext4 that needs e2fsck, and not just a replay of its journal.
	NeedsCheck bool

	// HasErrors is set for an ext4 in which the kernel or a tool has found errors. Unlike NeedsCheck, it is also
	// meaningful while the filesystem is mounted.
	HasErrors bool

	// Unfinished is set if mkfs.xfs has not finished. ext4 needs no such flag, because mkfs.ext4 writes its superblock
	// last.
	Unfinished bool

	// LastMount is zero until the first writable mount. On ext4 it changes with each one.
	LastMount int64

	layout ext4Layout

	// hasNewFeatures is set for an xfs that Linux 5.8 would not mount writable.
	hasNewFeatures bool
}

// ReadSuperblock reads the superblock of a device or an image. It parses the bytes itself, because running a tool would
// slow down every mount.
func ReadSuperblock(disk io.ReaderAt) (Superblock, error) {
	const ext4Offset = 1024
	start := make([]byte, 2*ext4Offset)
	if _, err := disk.ReadAt(start, 0); err != nil {
		return Superblock{}, fmt.Errorf("reading the superblock: %w", err)
	}
	if string(start[:4]) == "XFSB" {
		return xfsSuperblock(start), nil
	}
	return ext4Superblock(start[ext4Offset:]), nil
}

// NewFilesystemID returns a random UUID.
func NewFilesystemID() string {
	var id [16]byte
	_, _ = rand.Read(id[:]) // it never fails
	return formatUUID(id[:])
}

func formatUUID(b []byte) string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:16])
}

// xfsSuperblock parses an xfs superblock. The offsets are those of struct xfs_dsb in the kernel's xfs_format.h.
func xfsSuperblock(b []byte) Superblock {
	const (
		blockSizeAt, blocksAt, idAt, inProgressAt, freeBlocksAt   = 4, 8, 32, 126, 144
		readOnlyFeaturesAt, incompatibleFeaturesAt, logSequenceAt = 212, 216, 240

		// Linux 5.8 knows the lowest three bits of each set of features.
		oldFeatures = 0b111
	)
	be := binary.BigEndian
	blockSize, blocks := int64(be.Uint32(b[blockSizeAt:])), int64(be.Uint64(b[blocksAt:]))
	return Superblock{
		FSType: "xfs", ID: formatUUID(b[idAt:]), BlockSize: blockSize, Size: blocks * blockSize,
		Used:       (blocks - int64(be.Uint64(b[freeBlocksAt:]))) * blockSize,
		Unfinished: b[inProgressAt] != 0, LastMount: int64(be.Uint64(b[logSequenceAt:])),
		hasNewFeatures: (be.Uint32(b[readOnlyFeaturesAt:])|be.Uint32(b[incompatibleFeaturesAt:]))&^oldFeatures != 0,
	}
}

// ext4Superblock parses an ext4 superblock. The offsets are those of struct ext4_super_block in the kernel's ext4.h.
func ext4Superblock(b []byte) Superblock {
	const (
		inodesAt, freeInodesAt         = 0x00, 0x10
		blocksAt, blocksHighAt         = 0x04, 0x150
		freeBlocksAt, freeBlocksHighAt = 0x0c, 0x158
		logBlockSizeAt                 = 0x18
		mountTimeAt, mountCountAt      = 0x2c, 0x34
		magicAt, magic                 = 0x38, 0xef53
		stateAt, clean, hasErrors      = 0x3a, 1, 2
		idAt                           = 0x68
		overheadAt                     = 0x248
		maxLogBlockSize                = 6
	)
	le := binary.LittleEndian
	logBlockSize := le.Uint32(b[logBlockSizeAt:])
	layout := ext4LayoutOf(b)
	if le.Uint16(b[magicAt:]) != magic || logBlockSize > maxLogBlockSize || layout.blocksPerGroup == 0 || layout.inodesPerGroup == 0 {
		return Superblock{}
	}
	count := func(low, high int) int64 { return int64(le.Uint32(b[high:]))<<32 | int64(le.Uint32(b[low:])) }
	blockSize, blocks, state := int64(1024)<<logBlockSize, count(blocksAt, blocksHighAt), le.Uint16(b[stateAt:])
	used := blocks - count(freeBlocksAt, freeBlocksHighAt) - int64(le.Uint32(b[overheadAt:]))
	inodes := int64(le.Uint32(b[inodesAt:]))
	return Superblock{
		FSType: "ext4", ID: formatUUID(b[idAt:]), BlockSize: blockSize, Size: blocks * blockSize, Used: max(used, 0) * blockSize,
		NeedsCheck: state != clean, HasErrors: state&hasErrors != 0,
		LastMount: int64(le.Uint32(b[mountTimeAt:]))<<16 | int64(le.Uint16(b[mountCountAt:])),
		Inodes:    backends.Inodes{Total: inodes, Used: inodes - int64(le.Uint32(b[freeInodesAt:]))},
		layout:    layout,
	}
}

package host

import (
	"encoding/binary"
	"math"

	"stowage/backends"
)

// ext4Layout is how an ext4 is divided into block groups, which decides how it can grow.
type ext4Layout struct {
	firstBlock, blocksPerGroup int64
	inodesPerGroup, inodeSize  int64

	// Each group has a descriptor. Without meta_bg they all lie in one table
	// at the start, which is followed by some blocks that are reserved for more.
	descriptorSize, reservedBlocks int64
	hasMetaBG, is64Bit             bool
}

// ext4LayoutOf reads the layout from a superblock. The offsets are those of struct ext4_super_block in the kernel's
// ext4.h.
func ext4LayoutOf(b []byte) ext4Layout {
	const (
		firstBlockAt, blocksPerGroupAt, inodesPerGroupAt = 0x14, 0x20, 0x28
		inodeSizeAt, reservedBlocksAt, descriptorSizeAt  = 0x58, 0xce, 0xfe
		featuresAt, metaBG, bit64                        = 0x60, 0x10, 0x80
		smallestDescriptor, largestDescriptor            = 32, 1024
	)
	short := func(at int) int64 { return int64(binary.LittleEndian.Uint16(b[at:])) }
	long := func(at int) int64 { return int64(binary.LittleEndian.Uint32(b[at:])) }
	return ext4Layout{
		firstBlock: long(firstBlockAt), blocksPerGroup: long(blocksPerGroupAt),
		inodesPerGroup: long(inodesPerGroupAt), inodeSize: short(inodeSizeAt),
		descriptorSize: min(max(short(descriptorSizeAt), smallestDescriptor), largestDescriptor), reservedBlocks: short(reservedBlocksAt),
		hasMetaBG: long(featuresAt)&metaBG != 0, is64Bit: long(featuresAt)&bit64 != 0,
	}
}

func divideUp(n, by int64) int64 { return (n + by - 1) / by }

// tableBlocks is the length of the descriptor table, with its reserved blocks.
func (s Superblock) tableBlocks() int64 {
	groups := divideUp(s.Size/s.BlockSize-s.layout.firstBlock, s.layout.blocksPerGroup)
	return divideUp(groups, s.BlockSize/s.layout.descriptorSize) + s.layout.reservedBlocks
}

// GrowthLimit returns the size up to which the filesystem can safely grow, either while mounted or offline.
//
// The kernel never moves data to grow a mounted ext4. Offline, resize2fs does move data once the descriptor table is
// full, and can corrupt the filesystem as it does so. The offline limit therefore stops there.
func (s Superblock) GrowthLimit(mounted bool) int64 {
	if s.FSType != "ext4" {
		return backends.MaxSize
	}
	l := s.layout
	tableBlocks := l.blocksPerGroup - l.firstBlock // e2fsprogs allows no more
	if !l.hasMetaBG && !mounted {
		tableBlocks = s.tableBlocks()
	}
	groups := min(tableBlocks*(s.BlockSize/l.descriptorSize), math.MaxUint32/l.inodesPerGroup)
	blocks := min(groups*l.blocksPerGroup, backends.MaxSize/s.BlockSize)
	if !l.is64Bit {
		blocks = min(blocks, math.MaxUint32)
	}
	return max(blocks*s.BlockSize/backends.MiB*backends.MiB, s.Size)
}

// fills reports whether an ext4 is as large as it can be on a device of this size.
func (s Superblock) fills(size int64) bool {
	const (
		largestPage = 64 << 10 // resize2fs rounds the size down to a whole page
		slack       = 64       // bitmaps, and the 50 blocks of data that a group must have
	)
	l := s.layout
	if size-s.Size < largestPage {
		return true
	}
	// A last group that has no room for its own tables is not created, so a remainder that small also counts as filled.
	tables := divideUp(l.inodesPerGroup*l.inodeSize, s.BlockSize) + s.tableBlocks() + slack
	return (s.Size/s.BlockSize-l.firstBlock)%l.blocksPerGroup == 0 && (size-s.Size)/s.BlockSize <= tables
}

package archive

import (
	"context"
	"io"
	"runtime"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// WriteChanges writes a tar of the entries that the replica lacks, with patches for the large files that it already
// has.
func (o *Source) WriteChanges(ctx context.Context, w io.Writer) (sent Totals, err error) {
	c := changes{Source: o, packer: o.newPacker(ctx, w), comparers: make([]comparer, min(runtime.GOMAXPROCS(0), 4))}
	defer c.packer.out.stop()
	var tree treeSum
	var stamps uint64
	if err := o.walk(ctx, walker{files: statFiles, visit: func(f *walkEntry) (err error) {
		stamps += combine(sumOf(f.path), stampOf(&f.stat))
		inodeSum, isLink := tree.earlier(f)
		if isLink {
			err = c.packer.add(f)
		} else if inodeSum, err = c.add(ctx, f); f.isHardLinked() {
			c.packer.firstNames[f.id()] = f.path
		}
		tree.add(f, inodeSum)
		return err
	}}); err != nil {
		return sent, err
	}
	if stamps != o.stamps {
		return sent, errStillChanging
	}
	o.total = tree.total()
	return c.packer.totals, c.packer.finish()
}

// changes is the state of one call of WriteChanges.
type changes struct {
	*Source
	packer    *packer
	comparers []comparer
}

// add handles a file the first time that the walk reaches it. It sends nothing, a rename, a patch or the whole file,
// and returns the file's inode sum.
func (c changes) add(ctx context.Context, f *walkEntry) (inodeSum uint64, err error) {
	base, hasBase := c.baseOf(f)
	inodeSum, isUnchanged := c.inodeSums.get(stampOf(&f.stat))
	isUnchanged = isUnchanged && hasBase && c.replicaSums.has(entrySum(base, inodeSum))
	if isUnchanged && base == sumOf(f.path) {
		return inodeSum, nil
	}
	if err := c.open(f); err != nil {
		return 0, err
	}
	isFile := f.kind() == unix.S_IFREG
	switch {
	case !hasBase:
	case isFile && isUnchanged:
		return inodeSum, c.sendRename(f, base)
	case isFile && c.replicaSums.has(patchableSum(base)):
		return c.sendPatch(ctx, f, base)
	case f.stat.Blocks*blockSize < 2*patchableBlocks*c.blockLength: // a larger file with no block sums is new or has grown, so just send it
		before := c.scanner.content.filled
		inodeSum, err = c.readInodeSum(ctx, f, &c.packer.header)
		// The sum does not distinguish zeroes from a hole, so send a file that has either.
		hasZeroes := isFile && (c.scanner.content.filled-before)*pageSize < f.stat.Size
		if err != nil || !hasZeroes && c.replicaSums.has(entrySum(base, inodeSum)) {
			return inodeSum, err
		}
	}
	err = c.packer.add(f)
	return c.packer.header.inodeSum(c.packer.content.finish()), err
}

// baseOf returns the sum of the path at which the replica has the file that f can be updated from. It reports false if
// there is none.
func (c changes) baseOf(f *walkEntry) (path uint64, ok bool) {
	if earlier, ok := c.renamedFrom[f.id()]; ok {
		return earlier, true
	}
	path = sumOf(f.path)
	// If the replica's file is hard-linked and the path now names a different inode, the link must be broken even if
	// the contents are equal.
	id, wasShared := c.linkedPaths[path]
	return path, !c.vacated[path] && (!wasShared || id == f.id())
}

// open opens f, and refuses it if some process still has it open for writing.
func (c changes) open(f *walkEntry) error {
	if err := f.open(); err != nil || f.kind() != unix.S_IFREG || !c.isStamped(f) {
		return err
	}
	if has, _ := hasWriter(f.fd); has {
		return backends.ErrInUse.Errorf("a process on the node still has it open for writing; stop that, and try again")
	}
	return nil
}

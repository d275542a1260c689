package archive

import (
	"context"
	"io"
	"runtime"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// WriteChanges writes the entries that the replica lacks, and patches for the large files that it has.
func (o *Original) WriteChanges(ctx context.Context, w io.Writer) (sent Totals, err error) {
	c := changes{Original: o, packer: o.newPacker(ctx, w), comparers: make([]comparer, min(runtime.GOMAXPROCS(0), 4))}
	defer c.packer.out.stop()
	var tree treeSum
	var stamps uint64
	if err := o.walk(ctx, walker{files: statFiles, visit: func(f *found) (err error) {
		stamps += combine(sumOf(f.path), stampOf(&f.stat))
		inodeSum, isLink := tree.earlier(f)
		if isLink {
			err = c.packer.add(f)
		} else if inodeSum, err = c.add(ctx, f); f.isShared() {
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

type changes struct {
	*Original
	packer    *packer
	comparers []comparer
}

// add sends what it must of a file under its first name, and returns its sum.
func (c changes) add(ctx context.Context, f *found) (inodeSum uint64, err error) {
	base, hasBase := c.baseOf(f)
	inodeSum, isUnchanged := c.inodeSums.get(stampOf(&f.stat))
	isUnchanged = isUnchanged && hasBase && c.held.has(entrySum(base, inodeSum))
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
	case isFile && c.held.has(patchableSum(base)):
		return c.sendPatch(ctx, f, base)
	case f.stat.Blocks*blockSize < 2*patchableBlocks*c.blockLength: // a larger one is new, or has grown
		before := c.scanner.content.filled
		inodeSum, err = c.readInodeSum(ctx, f, &c.packer.header)
		// The sum does not tell zeroes from a hole.
		hasZeroes := isFile && (c.scanner.content.filled-before)*pageSize < f.stat.Size
		if err != nil || !hasZeroes && c.held.has(entrySum(base, inodeSum)) {
			return inodeSum, err
		}
	}
	err = c.packer.add(f)
	return c.packer.header.inodeSum(c.packer.content.finish()), err
}

// baseOf returns the path at which the replica had the file that may become f.
func (c changes) baseOf(f *found) (path uint64, ok bool) {
	if earlier, ok := c.renamedFrom[f.id()]; ok {
		return earlier, true
	}
	path = sumOf(f.path)
	// A hard link to what is now another file must be broken, though the two be alike.
	id, wasShared := c.sharedPaths[path]
	return path, !c.vacated[path] && (!wasShared || id == f.id())
}

func (c changes) open(f *found) error {
	if err := f.open(); err != nil || f.kind() != unix.S_IFREG || !c.isStamped(f) {
		return err
	}
	if has, _ := hasWriter(f.fd); has {
		return backends.ErrInUse.Errorf("a process on the node still has it open for writing; stop that, and try again")
	}
	return nil
}

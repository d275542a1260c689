package archive

import (
	"archive/tar"
	"context"
	"io"
	"maps"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// Original is a directory that is being copied to a [Replica]. Their calls pair up, in this order:
//
//	WriteAll      ReadAll, while the directory is in use
//	ReadSums      WriteSums
//	WriteNames    Prune, once it is in use no longer
//	WriteChanges  ReadChanges
//	CheckUnchanged
//	Verify        WriteSums
type Original struct {
	Options
	dir string

	// top is the directory as it was at first, and isStamping is set if stamps can be trusted on its filesystem.
	top        fileID
	isStamping bool

	// inodeSums has, by their stamps, the files that cannot have changed unless their stamps have.
	inodeSums table[uint64]

	// sharedPaths has the file at each path where the replica may have a hard link.
	sharedPaths map[uint64]fileID

	// largePaths has the path of each file of at least large bytes, by which a rename is recognised.
	largePaths map[fileID]largeFile
	large      int64

	// renamedFrom has the earlier path of each file that the replica has set aside, and vacated has those paths.
	renamedFrom map[fileID]uint64
	vacated     map[uint64]bool

	// held is what the replica has.
	held        sumSet
	blockLength int64

	// stamps adds up the tree's as WriteNames found them, and total is the tree's sum as WriteChanges found it.
	stamps, total uint64
	scanner       scanner
}

// NewOriginal reads nothing yet.
func NewOriginal(dir string, o Options) *Original {
	return &Original{
		Options: o, dir: dir, isStamping: isStamping(dir), large: patchableBlocks * pageSize,
		sharedPaths: map[uint64]fileID{}, largePaths: map[fileID]largeFile{}, renamedFrom: map[fileID]uint64{}, vacated: map[uint64]bool{},
	}
}

// Close frees its memory.
func (o *Original) Close() {
	o.inodeSums.free()
	o.held.free()
}

func (o *Original) newPacker(ctx context.Context, w io.Writer) *packer {
	p := newPacker(ctx, uncompressed{w}, Options{Progress: o.Progress, Note: func(path, problem string) {
		if problem != noteChanged { // the last pass mends that, or fails
			o.note(path, problem)
		}
	}})
	p.content = new(contentSum)
	return p
}

// walk passes over sockets.
func (o *Original) walk(ctx context.Context, w walker) error {
	visit := w.visit
	w.visit = func(f *found) error {
		switch {
		case f.kind() == unix.S_IFSOCK:
			w.note(f.path, "it is a socket, and is left out")
			return nil
		case f.path != "./":
		case o.top == fileID{}:
			o.top = f.id()
		case o.top != f.id(): // its files would be taken for deleted
			return backends.ErrUnavailable.Errorf("the source has been replaced, or its disk unmounted, since the copy began")
		}
		return visit(f)
	}
	return w.walk(ctx, o.dir)
}

// WriteAll writes the tree as a tar.
func (o *Original) WriteAll(ctx context.Context, w io.Writer) (Totals, error) {
	p := o.newPacker(ctx, w)
	defer p.out.stop()
	if err := o.walk(ctx, walker{visit: func(f *found) error {
		isSettled := o.isSettled(f) // before it is read
		if err := p.add(f); err != nil {
			return err
		}
		if f.isShared() {
			o.sharedPaths[sumOf(f.path)] = f.id()
		}
		if content := p.content.finish(); p.header.flag != tar.TypeLink {
			if o.rememberIfLarge(f); isSettled {
				return o.inodeSums.add(stampOf(&f.stat), p.header.inodeSum(content))
			}
		}
		return nil
	}}); err != nil {
		return p.totals, err
	}
	o.inodeSums.sort()
	return p.totals, p.finish()
}

func (o *Original) isStamped(f *found) bool { return o.isStamping && f.stat.Dev == o.top.device }

// isSettled reports whether any change from now on will change the stamp.
func (o *Original) isSettled(f *found) bool {
	if !o.isStamped(f) || untilSettled(&f.stat) > 0 {
		return false
	}
	if f.kind() != unix.S_IFREG {
		return true
	}
	has, isKnown := hasWriter(f.fd)
	return isKnown && !has
}

// rememberIfLarge bounds its memory by keeping only the largest.
func (o *Original) rememberIfLarge(f *found) {
	const most = 1 << 15
	if f.kind() != unix.S_IFREG || f.stat.Size < o.large {
		return
	}
	o.largePaths[f.id()] = largeFile{sumOf(f.path), f.stat.Size}
	for len(o.largePaths) > most {
		o.large *= 2
		maps.DeleteFunc(o.largePaths, func(_ fileID, file largeFile) bool { return file.size < o.large })
	}
}

type largeFile struct {
	path uint64
	size int64
}

// ReadSums learns what the replica has, by blocks of the length that it has chosen.
func (o *Original) ReadSums(r io.Reader, blockLength int64) error {
	if blockLength < pageSize || blockLength&(blockLength-1) != 0 {
		return backends.ErrInvalid.Errorf("blocks cannot be %d bytes long", blockLength)
	}
	o.blockLength = blockLength
	return o.held.read(r)
}

// WriteNames tells which paths remain, and which large files have been renamed. It notes what is left out.
func (o *Original) WriteNames(ctx context.Context, w io.Writer) error {
	names, unsettled := newSumWriter(w), time.Duration(0)
	if err := o.walk(ctx, walker{Options: o.Options, files: statFiles, visit: func(f *found) error {
		path := sumOf(f.path)
		o.stamps += combine(path, stampOf(&f.stat))
		if wait := untilSettled(&f.stat); wait <= time.Second+clockTick { // or else the clock has been put back
			unsettled = max(unsettled, wait)
		}
		earlier, wasLarge := o.largePaths[f.id()]
		delete(o.largePaths, f.id()) // only its first name is sent as a file
		if wasLarge && earlier.path != path && f.kind() == unix.S_IFREG && o.held.has(patchableSum(earlier.path)) && !o.vacated[earlier.path] {
			o.renamedFrom[f.id()], o.vacated[earlier.path] = earlier.path, true
			if err := names.add(renamedSum(earlier.path)); err != nil {
				return err
			}
		}
		return names.add(path)
	}}); err != nil {
		return err
	}
	defer time.Sleep(unsettled) // so that CheckUnchanged sees any write that comes after a file has been read
	return names.finish(uint64(len(o.vacated)))
}

var errStillChanging = backends.ErrInUse.Errorf("the source changed during the last pass; stop whatever else writes to it, and try again")

// CheckUnchanged fails if the tree has changed since WriteNames began.
func (o *Original) CheckUnchanged(ctx context.Context) error {
	var stamps uint64
	err := o.walk(ctx, walker{files: statFiles, visit: func(f *found) error {
		stamps += combine(sumOf(f.path), stampOf(&f.stat))
		return nil
	}})
	if err == nil && stamps != o.stamps {
		return errStillChanging
	}
	return err
}

// Verify fails unless the replica's sums are those of the tree that WriteChanges found.
func (o *Original) Verify(ctx context.Context, r io.Reader) error {
	if err := o.held.read(r); err != nil || o.held.last == o.total {
		return err
	}
	const advice = "so it is given up; if that recurs, either a disk is failing or the new volume's filesystem cannot keep all that the old one does"
	var h header
	if err := o.walk(ctx, walker{visit: func(f *found) error {
		inodeSum, err := o.readInodeSum(ctx, f, &h)
		if err == nil && !o.held.has(entrySum(sumOf(f.path), inodeSum)) {
			return backends.ErrConflict.Errorf("the copy differs from it in data, owner, mode, time or attributes, %s", advice)
		}
		return err
	}}); err != nil {
		return err
	}
	return backends.ErrConflict.Errorf("the copy has further files, or other hard links, than its source, %s", advice)
}

func (o *Original) readInodeSum(ctx context.Context, f *found, h *header) (uint64, error) {
	if err := h.describe(f); err != nil {
		return 0, err
	}
	content, err := o.scanner.sumFile(ctx, f)
	return h.inodeSum(content), err
}

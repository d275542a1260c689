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

// Source is a directory that is being copied to a [Replica]. The two sides' methods are called in pairs, in this order:
//
//	Source          Replica
//	WriteAll        ReadAll       the first pass, while the directory is in use
//	ReadSums        WriteSums
//	WriteNames      Prune         the last pass, once it is no longer in use
//	WriteChanges    ReadChanges
//	CheckUnchanged
//	Verify          WriteSums
type Source struct {
	Options
	dir string

	// root identifies the directory as the first walk found it. hasReliableStamps is set if its filesystem changes a
	// file's stamp on every write.
	root              fileID
	hasReliableStamps bool

	// inodeSums maps stamps to inode sums, for the files that cannot change without their stamp changing.
	inodeSums table[uint64]

	// linkedPaths maps the sum of each path that had several hard links in the first pass to its file.
	linkedPaths map[uint64]fileID

	// largePaths holds the path of each file of at least large bytes, so that its rename can be detected.
	largePaths map[fileID]largeFile
	large      int64

	// renamedFrom holds the earlier path of each renamed file, which the replica has set aside. vacated is the set of
	// those paths.
	renamedFrom map[fileID]uint64
	vacated     map[uint64]bool

	// replicaSums holds the checksums that the replica has reported.
	replicaSums sumSet
	blockLength int64

	// stamps is the sum of the tree's stamps as WriteNames found them. total is the tree's checksum as WriteChanges
	// found it.
	stamps, total uint64
	scanner       scanner
}

// NewSource returns a Source for dir. It reads no files yet.
func NewSource(dir string, o Options) *Source {
	return &Source{
		Options: o, dir: dir, hasReliableStamps: hasReliableStamps(dir), large: patchableBlocks * pageSize,
		linkedPaths: map[uint64]fileID{}, largePaths: map[fileID]largeFile{}, renamedFrom: map[fileID]uint64{}, vacated: map[uint64]bool{},
	}
}

// Close frees the checksum tables, which are outside Go's heap.
func (o *Source) Close() {
	o.inodeSums.free()
	o.replicaSums.free()
}

func (o *Source) newPacker(ctx context.Context, w io.Writer) *packer {
	p := newPacker(ctx, uncompressed{w}, Options{Progress: o.Progress, Note: func(path, problem string) {
		if problem != noteChanged { // the last pass copies it again, or fails
			o.note(path, problem)
		}
	}})
	p.content = new(contentSum)
	return p
}

// walk walks the source, and skips sockets. It fails if the root directory is not the one that the first walk found.
func (o *Source) walk(ctx context.Context, w walker) error {
	visit := w.visit
	w.visit = func(f *walkEntry) error {
		switch {
		case f.kind() == unix.S_IFSOCK:
			w.note(f.path, "it is a socket, and is left out")
			return nil
		case f.path != "./":
		case o.root == fileID{}:
			o.root = f.id()
		case o.root != f.id(): // otherwise all its files would look deleted
			return backends.ErrUnavailable.Errorf("the source has been replaced, or its disk unmounted, since the copy began")
		}
		return visit(f)
	}
	return w.walk(ctx, o.dir)
}

// WriteAll writes the whole tree as a tar, and remembers what the last pass needs in order to skip unchanged files.
func (o *Source) WriteAll(ctx context.Context, w io.Writer) (Totals, error) {
	p := o.newPacker(ctx, w)
	defer p.out.stop()
	if err := o.walk(ctx, walker{visit: func(f *walkEntry) error {
		isSettled := o.isSettled(f) // this must be checked before the file is read
		if err := p.add(f); err != nil {
			return err
		}
		if f.isHardLinked() {
			o.linkedPaths[sumOf(f.path)] = f.id()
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

func (o *Source) isStamped(f *walkEntry) bool {
	return o.hasReliableStamps && f.stat.Dev == o.root.device
}

// isSettled reports whether any future change to the file will also change its stamp.
func (o *Source) isSettled(f *walkEntry) bool {
	if !o.isStamped(f) || untilSettled(&f.stat) > 0 {
		return false
	}
	if f.kind() != unix.S_IFREG {
		return true
	}
	has, isKnown := hasWriter(f.fd)
	return isKnown && !has
}

// rememberIfLarge records a large file's path. To bound its memory, it raises the threshold when there are too many.
func (o *Source) rememberIfLarge(f *walkEntry) {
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

// ReadSums reads the checksums of what the replica has. blockLength is the block size that the replica chose.
func (o *Source) ReadSums(r io.Reader, blockLength int64) error {
	if blockLength < pageSize || blockLength&(blockLength-1) != 0 {
		return backends.ErrInvalid.Errorf("blocks cannot be %d bytes long", blockLength)
	}
	o.blockLength = blockLength
	return o.replicaSums.read(r)
}

// WriteNames sends the sums of the paths that still exist, and of the large files that have been renamed. It notes what
// is not copied.
func (o *Source) WriteNames(ctx context.Context, w io.Writer) error {
	names, unsettled := newSumWriter(w), time.Duration(0)
	if err := o.walk(ctx, walker{Options: o.Options, files: statFiles, visit: func(f *walkEntry) error {
		path := sumOf(f.path)
		o.stamps += combine(path, stampOf(&f.stat))
		if wait := untilSettled(&f.stat); wait <= time.Second+clockTick { // a longer wait means that the clock has been set back
			unsettled = max(unsettled, wait)
		}
		earlier, wasLarge := o.largePaths[f.id()]
		delete(o.largePaths, f.id()) // only its first name is sent as a file
		if wasLarge && earlier.path != path && f.kind() == unix.S_IFREG && o.replicaSums.has(patchableSum(earlier.path)) && !o.vacated[earlier.path] {
			o.renamedFrom[f.id()], o.vacated[earlier.path] = earlier.path, true
			if err := names.add(renamedSum(earlier.path)); err != nil {
				return err
			}
		}
		return names.add(path)
	}}); err != nil {
		return err
	}
	defer time.Sleep(unsettled) // so that any write after a file is read changes its stamp, for CheckUnchanged
	return names.finish(uint64(len(o.vacated)))
}

var errStillChanging = backends.ErrInUse.Errorf("the source changed during the last pass; stop whatever else writes to it, and try again")

// CheckUnchanged fails if the tree has changed since WriteNames began.
func (o *Source) CheckUnchanged(ctx context.Context) error {
	var stamps uint64
	err := o.walk(ctx, walker{files: statFiles, visit: func(f *walkEntry) error {
		stamps += combine(sumOf(f.path), stampOf(&f.stat))
		return nil
	}})
	if err == nil && stamps != o.stamps {
		return errStillChanging
	}
	return err
}

// Verify reads the replica's checksums, and fails unless they match the tree as WriteChanges found it.
func (o *Source) Verify(ctx context.Context, r io.Reader) error {
	if err := o.replicaSums.read(r); err != nil || o.replicaSums.last == o.total {
		return err
	}
	const advice = "so it is given up; if that recurs, either a disk is failing or the new volume's filesystem cannot keep all that the old one does"
	var h header
	if err := o.walk(ctx, walker{visit: func(f *walkEntry) error {
		inodeSum, err := o.readInodeSum(ctx, f, &h)
		if err == nil && !o.replicaSums.has(entrySum(sumOf(f.path), inodeSum)) {
			return backends.ErrConflict.Errorf("the copy differs from it in data, owner, mode, time or attributes, %s", advice)
		}
		return err
	}}); err != nil {
		return err
	}
	return backends.ErrConflict.Errorf("the copy has further files, or other hard links, than its source, %s", advice)
}

func (o *Source) readInodeSum(ctx context.Context, f *walkEntry, h *header) (uint64, error) {
	if err := h.describe(f); err != nil {
		return 0, err
	}
	content, err := o.scanner.sumFile(ctx, f)
	return h.inodeSum(content), err
}

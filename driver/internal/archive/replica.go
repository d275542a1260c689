package archive

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxBlocks bounds the memory for block checksums: a larger tree gets larger blocks.
	maxBlocks = 1 << 19

	// A file with fewer than patchableBlocks blocks of data is sent whole if it changes.
	patchableBlocks = 16
)

// Replica is the copy of a [Source], in a directory that nothing else writes to. Every checksum that it reports comes
// from reading its own files back.
type Replica struct {
	Options
	dir string

	// BlockLength is the size of the blocks whose checksums are compared. ReadAll chooses it.
	BlockLength int64

	// inodeSums caches the inode sums from the first WriteSums, and contentSums the content sums of large files. Both
	// are keyed by stamp.
	inodeSums   table[uint64]
	contentSums map[uint64]uint64

	// aside names a temporary directory in the root, which holds files while they are being renamed.
	aside string

	isUpdated bool
	scanner   scanner
}

// NewReplica returns a Replica in dir, which must be empty.
func NewReplica(dir string, o Options) *Replica {
	return &Replica{Options: o, dir: dir, BlockLength: pageSize, contentSums: map[uint64]uint64{}, aside: ".stowage-" + rand.Text()}
}

// Close frees the checksum table, which is outside Go's heap.
func (r *Replica) Close() { r.inodeSums.free() }

// ReadAll unpacks the first pass.
func (r *Replica) ReadAll(ctx context.Context, from io.Reader) error {
	totals, err := (&unpacker{Options: r.Options, isStrict: true}).unpack(ctx, from, r.dir)
	for totals.Bytes/r.BlockLength > maxBlocks {
		r.BlockLength *= 2
	}
	return err
}

// WriteSums sends the checksums of everything in the directory. The second call reads only the files that the last pass
// touched.
func (r *Replica) WriteSums(ctx context.Context, w io.Writer) error {
	files := statFiles
	if !r.isUpdated {
		files = openFiles
		time.Sleep(clockTick) // so that even the last files have stamps that can be cached
	}
	s := checksummer{Replica: r, sums: newSumWriter(w)}
	var tree treeSum
	if err := (walker{files: files, visit: func(f *walkEntry) (err error) {
		inodeSum, isKnown := tree.earlier(f)
		if !isKnown && r.isUpdated {
			inodeSum, isKnown = r.inodeSums.get(stampOf(&f.stat))
		}
		if !isKnown {
			if inodeSum, err = s.read(ctx, f); err != nil {
				return err
			}
		}
		tree.add(f, inodeSum)
		return s.sums.add(entrySum(sumOf(f.path), inodeSum))
	}}).walk(ctx, r.dir); err != nil {
		return err
	}
	if !r.isUpdated {
		r.inodeSums.sort()
	}
	return s.sums.finish(tree.total())
}

// checksummer is the state of one call of WriteSums.
type checksummer struct {
	*Replica
	sums   sumWriter
	header header
	blocks int
}

func (s *checksummer) read(ctx context.Context, f *walkEntry) (inodeSum uint64, err error) {
	if err := f.open(); err != nil {
		return 0, err
	}
	if err := s.header.describe(f); err != nil {
		return 0, err
	}
	stamp := stampOf(&f.stat)
	content, isKnown := s.contentSums[stamp]
	switch {
	case isKnown:
	case !s.isUpdated && f.kind() == unix.S_IFREG && f.stat.Size >= patchableBlocks*s.BlockLength:
		content, err = s.readBlocks(ctx, f)
	default:
		content, err = s.scanner.sumFile(ctx, f)
	}
	if inodeSum = s.header.inodeSum(content); !s.isUpdated && untilSettled(&f.stat) <= 0 {
		err = cmp.Or(err, s.inodeSums.add(stamp, inodeSum))
	}
	return inodeSum, err
}

func (s *checksummer) readBlocks(ctx context.Context, f *walkEntry) (content uint64, err error) {
	extents, _, err := dataExtents(f.fd, f.stat.Size)
	if err != nil {
		return 0, err
	}
	if lengthOf(extents) < patchableBlocks*s.BlockLength {
		return s.scanner.sum(ctx, f.fd, extents...)
	}
	path := sumOf(f.path)
	content, err = s.scanner.scan(ctx, f.fd, extents, s.BlockLength, func(_ extent, sum uint64) error {
		if s.blocks++; s.blocks > maxBlocks+maxBlocks/4 {
			return nil // holes have split the blocks into too many parts; the rest will be sent again
		}
		return s.sums.add(blockSum(path, sum))
	})
	s.contentSums[stampOf(&f.stat)] = content
	return content, cmp.Or(err, s.sums.add(patchableSum(path)))
}

// Prune deletes the paths that the source no longer has, which makes room for the changes. It first sets renamed files
// aside.
func (r *Replica) Prune(ctx context.Context, from io.Reader) error {
	r.isUpdated = true
	names := new(sumSet)
	defer names.free()
	if err := names.read(from); err != nil {
		return err
	}
	if renames := names.last; renames > 0 {
		if err := r.setAside(ctx, names); err != nil {
			return err
		}
	}
	return r.walkNames(ctx, func(f *walkEntry) error {
		if names.has(sumOf(f.path)) || strings.HasPrefix(f.path, "./"+r.aside+"/") {
			return nil
		}
		return keepingTime(f.dir, func() error { return os.RemoveAll(f.procPath()) })
	})
}

func (r *Replica) walkNames(ctx context.Context, visit func(*walkEntry) error) error {
	return walker{visit: visit, files: nameFiles}.walk(ctx, r.dir)
}

func asideName(path uint64) string { return strconv.FormatUint(path, 16) }

func (r *Replica) setAside(ctx context.Context, names *sumSet) error {
	aside := filepath.Join(r.dir, r.aside)
	if err := r.inRoot(func() error { return os.Mkdir(aside, 0o700) }); err != nil {
		return err
	}
	return r.walkNames(ctx, func(f *walkEntry) error {
		path := sumOf(f.path)
		if !names.has(renamedSum(path)) {
			return nil
		}
		return keepingTime(f.dir, func() error {
			return r.rename(f.fileRef, fileRef{dir: unix.AT_FDCWD, name: filepath.Join(aside, asideName(path))})
		})
	})
}

func (r *Replica) restoreAside(name string, to fileRef) error {
	return r.rename(fileRef{dir: unix.AT_FDCWD, name: filepath.Join(r.dir, r.aside, filepath.Base(name))}, to)
}

// rename renames a file, and moves its cached content sum to its new stamp.
func (r *Replica) rename(from, to fileRef) error {
	var before, after unix.Stat_t
	if err := cmp.Or(from.lstat(&before), unix.Renameat(from.dir, from.name, to.dir, to.name), to.lstat(&after)); err != nil {
		return os.NewSyscallError("rename", err)
	}
	if content, isKnown := r.contentSums[stampOf(&before)]; isKnown {
		r.contentSums[stampOf(&after)] = content
	}
	return nil
}

// ReadChanges applies the last pass.
func (r *Replica) ReadChanges(ctx context.Context, from io.Reader) error {
	if _, err := (&unpacker{Options: r.Options, isStrict: true, patchFile: r.patchFile}).unpack(ctx, from, r.dir); err != nil {
		return err
	}
	return r.inRoot(func() error { return os.RemoveAll(filepath.Join(r.dir, r.aside)) })
}

func (r *Replica) inRoot(op func() error) error {
	top, err := os.Open(r.dir)
	if err != nil {
		return err
	}
	defer top.Close()
	return keepingTime(int(top.Fd()), op)
}

// keepingTime runs op, and then restores the directory's modification time.
func keepingTime(dir int, op func() error) error {
	var stat unix.Stat_t
	if err := unix.Fstat(dir, &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	return cmp.Or(op(), fileRef{dir: dir, name: "."}.setModified(stat.Mtim))
}

func (n fileRef) lstat(stat *unix.Stat_t) error {
	return unix.Fstatat(n.dir, n.name, stat, unix.AT_SYMLINK_NOFOLLOW)
}

func (n fileRef) isSameFile(other fileRef) bool {
	var a, b unix.Stat_t
	return n.lstat(&a) == nil && other.lstat(&b) == nil && a.Dev == b.Dev && a.Ino == b.Ino
}

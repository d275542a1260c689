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
	// maxBlocks bounds the memory for the sums of blocks: a larger tree has larger blocks.
	maxBlocks = 1 << 19

	// A file with less data than patchableBlocks is sent whole if it changes.
	patchableBlocks = 16
)

// Replica is the copy of an [Original], in a directory that nothing else writes to.
// All that it says of its files it has read from them.
type Replica struct {
	Options
	dir string

	// BlockLength is chosen by ReadAll.
	BlockLength int64

	// inodeSums has what the first WriteSums read, and contentSums the large files' data, by their stamps.
	inodeSums   table[uint64]
	contentSums map[uint64]uint64

	// aside is the name of a directory at the top, for files that are between two names.
	aside string

	isUpdated bool
	scanner   scanner
}

// NewReplica takes an empty directory.
func NewReplica(dir string, o Options) *Replica {
	return &Replica{Options: o, dir: dir, BlockLength: pageSize, contentSums: map[uint64]uint64{}, aside: ".stowage-" + rand.Text()}
}

// Close frees its memory.
func (r *Replica) Close() { r.inodeSums.free() }

// ReadAll unpacks the first pass.
func (r *Replica) ReadAll(ctx context.Context, from io.Reader) error {
	totals, err := (&unpacker{Options: r.Options, isStrict: true}).unpack(ctx, from, r.dir)
	for totals.Bytes/r.BlockLength > maxBlocks {
		r.BlockLength *= 2
	}
	return err
}

// WriteSums tells what the directory holds. The second time, it reads only the files that have been touched.
func (r *Replica) WriteSums(ctx context.Context, w io.Writer) error {
	files := statFiles
	if !r.isUpdated {
		files = openFiles
		time.Sleep(clockTick) // so that the last files are settled too
	}
	s := survey{Replica: r, sums: newSumWriter(w)}
	var tree treeSum
	if err := (walker{files: files, visit: func(f *found) (err error) {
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

type survey struct {
	*Replica
	sums   sumWriter
	header header
	blocks int
}

func (s *survey) read(ctx context.Context, f *found) (inodeSum uint64, err error) {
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

func (s *survey) readBlocks(ctx context.Context, f *found) (content uint64, err error) {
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
			return nil // holes have split them, and the rest will be sent again
		}
		return s.sums.add(blockSum(path, sum))
	})
	s.contentSums[stampOf(&f.stat)] = content
	return content, cmp.Or(err, s.sums.add(patchableSum(path)))
}

// Prune removes what the original no longer has, which makes room for the changes.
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
	return r.walkNames(ctx, func(f *found) error {
		if names.has(sumOf(f.path)) || strings.HasPrefix(f.path, "./"+r.aside+"/") {
			return nil
		}
		return keepingTime(f.dir, func() error { return os.RemoveAll(f.procPath()) })
	})
}

func (r *Replica) walkNames(ctx context.Context, visit func(*found) error) error {
	return walker{visit: visit, files: nameFiles}.walk(ctx, r.dir)
}

func asideName(path uint64) string { return strconv.FormatUint(path, 16) }

func (r *Replica) setAside(ctx context.Context, names *sumSet) error {
	aside := filepath.Join(r.dir, r.aside)
	if err := r.atTop(func() error { return os.Mkdir(aside, 0o700) }); err != nil {
		return err
	}
	return r.walkNames(ctx, func(f *found) error {
		path := sumOf(f.path)
		if !names.has(renamedSum(path)) {
			return nil
		}
		return keepingTime(f.dir, func() error {
			return r.rename(f.node, node{dir: unix.AT_FDCWD, name: filepath.Join(aside, asideName(path))})
		})
	})
}

func (r *Replica) bringBack(name string, to node) error {
	return r.rename(node{dir: unix.AT_FDCWD, name: filepath.Join(r.dir, r.aside, filepath.Base(name))}, to)
}

// rename keeps a file's content sum, though its stamp changes.
func (r *Replica) rename(from, to node) error {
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
	return r.atTop(func() error { return os.RemoveAll(filepath.Join(r.dir, r.aside)) })
}

func (r *Replica) atTop(op func() error) error {
	top, err := os.Open(r.dir)
	if err != nil {
		return err
	}
	defer top.Close()
	return keepingTime(int(top.Fd()), op)
}

// keepingTime gives a directory its modification time back after op.
func keepingTime(dir int, op func() error) error {
	var stat unix.Stat_t
	if err := unix.Fstat(dir, &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	return cmp.Or(op(), node{dir: dir, name: "."}.setModified(stat.Mtim))
}

func (n node) lstat(stat *unix.Stat_t) error {
	return unix.Fstatat(n.dir, n.name, stat, unix.AT_SYMLINK_NOFOLLOW)
}

func (n node) isSameFile(other node) bool {
	var a, b unix.Stat_t
	return n.lstat(&a) == nil && other.lstat(&b) == nil && a.Dev == b.Dev && a.Ino == b.Ino
}

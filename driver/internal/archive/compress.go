package archive

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/bzip2"
	"context"
	"errors"
	"io"
	"os/exec"
	"path/filepath"
	"strings"

	"stowage/backends"
)

// Compression names an archive's compression. The zero value means none.
type Compression string

const (
	withGzip  Compression = "gzip"
	withZstd  Compression = "zstd"
	withBzip2 Compression = "bzip2"
	withXz    Compression = "xz"
)

// CompressionFor returns the compression that a file name's extension asks for.
func CompressionFor(name string) (Compression, error) {
	switch extension := strings.ToLower(filepath.Ext(name)); extension {
	case ".gz", ".tgz":
		return withGzip, nil
	case ".zst", ".tzst", ".zstd":
		return withZstd, nil
	case ".bz2", ".tbz2", ".xz", ".txz", ".lz4", ".zip":
		return "", backends.ErrInvalid.Errorf("an archive is never written as %s; end the name in .tar, .tar.gz or .tar.zst, or give - and pipe it to a compressor", extension)
	}
	return "", nil
}

// CompressionNamed returns the named compression, which must be one that Pack can apply.
func CompressionNamed(name string) (Compression, error) {
	switch c := Compression(name); c {
	case withGzip, withZstd:
		return c, nil
	default:
		return "", backends.ErrInvalid.Errorf("an archive is compressed with gzip or zstd, and not %s", backends.Quote(name))
	}
}

// Check fails if this build cannot apply the compression.
func (c Compression) Check() error {
	if c == withZstd {
		return checkZstd()
	}
	return nil
}

// compressionOf detects the compression from an archive's first block.
func compressionOf(start []byte) Compression {
	has := func(magic string) bool { return bytes.HasPrefix(start, []byte(magic)) }
	switch {
	case len(start) >= blockSize && bytes.HasPrefix((*block)(start).at(magicField), []byte("ustar")) && !has("\x1f\x8b") && !has("\x28\xb5"):
		return "" // a plain tar, even if its first file name looks like a magic number
	case has("\x1f\x8b"):
		return withGzip
	case has("\x28\xb5\x2f\xfd"), has("\x50\x2a\x4d\x18"): // pzstd starts with a skippable frame
		return withZstd
	case has("BZh"):
		return withBzip2
	case has("\xfd7zXZ\x00"):
		return withXz
	}
	return ""
}

type uncompressed struct{ io.Writer }

func (uncompressed) Close() error { return nil }

// writer returns a compressor that writes to w. Closing it does not close w.
func (c Compression) writer(w io.Writer) (io.WriteCloser, error) {
	switch c {
	case withGzip:
		return newGzipWriter(w), nil
	case withZstd:
		return newZstdWriter(w)
	default:
		return uncompressed{w}, nil
	}
}

func decompress(ctx context.Context, source io.Reader) (io.ReadCloser, error) {
	r := bufio.NewReaderSize(source, 64<<10)
	start, err := r.Peek(blockSize)
	if len(start) == 0 && errors.Is(err, io.EOF) {
		return nil, backends.ErrInvalid.Errorf("the archive is empty; see whether what made it has failed")
	} else if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	switch compressionOf(start) {
	case withGzip:
		members := gzipReader{new(gzipMember), r}
		return members, members.Reset(r)
	case withZstd:
		return newZstdReader(r)
	case withBzip2:
		return io.NopCloser(bzip2.NewReader(r)), nil
	case withXz:
		return unxz(ctx, r), nil
	default:
		return io.NopCloser(r), nil
	}
}

// isPadding reports whether a decompressor's error was caused by trailing zeroes, after it had verified everything
// before them. bsdtar adds such padding, after compression, when it writes to a pipe.
func isPadding(err error) bool {
	return isNoZstdFrame(err) || errors.Is(err, bzip2.StructuralError("bad magic value in continuation file"))
}

// gzipReader reads all members of a gzip stream, and treats trailing zeroes as its end.
type gzipReader struct {
	*gzipMember
	source *bufio.Reader
}

func (g gzipReader) Read(p []byte) (int, error) {
	g.Multistream(false)
	n, err := g.gzipMember.Read(p)
	if !errors.Is(err, io.EOF) {
		return n, err
	}
	if next, err := g.source.Peek(1); err != nil || next[0] == 0 {
		return n, cmp.Or(err, io.EOF)
	}
	return n, g.Reset(g.source)
}

// unxz decompresses with the node's xz program, as GNU tar does.
func unxz(ctx context.Context, r io.Reader) io.ReadCloser {
	reader, writer := io.Pipe()
	go func() {
		path, _ := exec.LookPath("xz")
		var stderr strings.Builder
		xz := exec.CommandContext(ctx, cmp.Or(path, "/usr/bin/xz"), "--decompress", "--stdout")
		xz.Stdin, xz.Stdout, xz.Stderr = r, writer, &stderr
		err := xz.Start()
		if err != nil {
			err = backends.ErrUnavailable.Errorf("the archive is compressed with xz, and this node cannot run that; install it, or decompress the archive first: %w", err)
		} else if err = xz.Wait(); err != nil && stderr.Len() > 0 {
			err = errors.New(strings.TrimSpace(stderr.String()))
		}
		writer.CloseWithError(err)
	}()
	return reader
}

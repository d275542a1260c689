//go:build lite

package archive

import (
	"compress/gzip"
	"io"

	"stowage/backends"
)

// gzipMember is the standard library's reader. The lite build has that gzip, which is slower but much smaller, and no
// zstd.

type gzipMember = gzip.Reader

func newGzipWriter(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) }

func checkZstd() error {
	return backends.ErrInvalid.Errorf("the lite build has no zstd; use the full build or .gz, or give - and pipe the tar through the zstd program")
}

func newZstdWriter(io.Writer) (io.WriteCloser, error) { return nil, checkZstd() }

func newZstdReader(io.Reader) (io.ReadCloser, error) { return nil, checkZstd() }

func isNoZstdFrame(error) bool { return false }

//go:build !lite

package archive

import (
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

type gzipMember = gzip.Reader

func newGzipWriter(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) }

func checkZstd() error { return nil }

func newZstdWriter(w io.Writer) (io.WriteCloser, error) {
	return zstd.NewWriter(w, zstd.WithWindowSize(2<<20), zstd.WithEncoderConcurrency(2))
}

func newZstdReader(r io.Reader) (io.ReadCloser, error) {
	const maxWindow = 128 << 20 // the largest window that an archive may require; the zstd program has the same limit
	frames, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
	if err != nil {
		return nil, err
	}
	return frames.IOReadCloser(), nil
}

func isNoZstdFrame(err error) bool { return errors.Is(err, zstd.ErrMagicMismatch) }

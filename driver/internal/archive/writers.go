package archive

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"
)

// HasWriters reports whether any file in the tree is known to be open or mapped for writing.
func HasWriters(ctx context.Context, dir string) (bool, error) {
	errFound := errors.New("it has a writer")
	err := walk(ctx, dir, Options{}, func(f *walkEntry) error {
		if f.kind() != unix.S_IFREG {
			return nil
		}
		if has, _ := hasWriter(f.fd); has {
			return errFound
		}
		return nil
	})
	if errors.Is(err, errFound) {
		return true, nil
	}
	return false, err
}

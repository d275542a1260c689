package glusterfs

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"stowage/backends"
)

// export is what one client mounts: a share, or a directory of it.
type export struct{ share, subdir string }

// name is that of the client's mount point and log. No share's has a plus sign.
func (e export) name() string {
	if e.subdir == "" {
		return e.share
	}
	return e.share + "+" + backends.Key(e.share, e.subdir)
}

// throughAnyExport calls connect with the exports that hold a directory, and its path
// below each, until one works. With auth.allow a server can admit a node to the top of a
// share or to a directory, and neither implies the other. The top comes first, since volumes share its client.
func (b backend) throughAnyExport(ctx context.Context, key, share, path string, connect func(e export, below string) error) error {
	if path = filepath.Clean(path); path == "." {
		return connect(export{share: share}, path)
	}
	exports := []export{{share: share}, {share, path}}
	if state, _, _ := b.states.Read(key); state.Name == exports[1].name() {
		slices.Reverse(exports) // an open volume keeps its client
	}
	var failures []error
	for _, e := range exports {
		below := path
		if e.subdir != "" {
			below = "."
		}
		err := connect(e, below)
		if err == nil {
			return nil
		}
		if failures = append(failures, err); ctx.Err() != nil {
			break
		}
	}
	return errors.Join(failures...)
}

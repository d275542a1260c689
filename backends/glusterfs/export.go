package glusterfs

import (
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/sharedfs"
)

var shareName = backends.Word("-_.")

// exportOf returns a share, or a directory of it. No share's name has a plus sign.
func exportOf(share, subdir string) sharedfs.Export {
	e := sharedfs.Export{Name: share, Title: "the GlusterFS volume " + filepath.Join(share, subdir), Share: share, Subdir: subdir}
	if subdir != "" {
		e.Name += "+" + backends.Key(share, subdir)
	}
	return e
}

func (f filesystem) Home(string) (sharedfs.Place, error) {
	if f.Settings["volume"] == "" {
		return sharedfs.Place{}, backends.ErrInvalid.Errorf("this pool has no setting volume, so %w; add one to pool.yaml", sharedfs.ErrNoHome)
	}
	return sharedfs.Place{Export: exportOf(f.Settings["volume"], "")}, nil
}

// Locate takes SHARE or SHARE/PATH. With auth.allow a server can admit a node to the top of a share or
// to a directory, and neither implies the other. The top comes first, since volumes share its client.
func (filesystem) Locate(_, existing string) ([]sharedfs.Place, error) {
	share, path, _ := strings.Cut(existing, "/")
	if _, err := shareName(share); err != nil || path != "" && !filepath.IsLocal(path) {
		return nil, backends.ErrInvalid.Errorf("existing must be a GlusterFS volume, or VOLUME/DIRECTORY, not %s", backends.Quote(existing))
	}
	if path = filepath.Clean(path); path == "." {
		return []sharedfs.Place{{Export: exportOf(share, "")}}, nil
	}
	return []sharedfs.Place{{Export: exportOf(share, ""), Dir: path}, {Export: exportOf(share, path)}}, nil
}

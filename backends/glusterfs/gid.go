package glusterfs

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

// gidNote, in a volume's directory, is a link to the gid that it may have taken.
const gidNote = "gid"

type gidRange struct{ least, most int }

func gidRangeOf(options backends.Values) (gidRange, error) {
	least, _ := strconv.Atoi(options["gidMin"]) // checked already, or absent
	most, _ := strconv.Atoi(options["gidMax"])
	r := gidRange{cmp.Or(least, 2000), cmp.Or(most, math.MaxInt32)}
	if r.least > r.most {
		return r, backends.ErrInvalid.Errorf("gidMin, %d, is above gidMax, %d; correct the StorageClass", r.least, r.most)
	}
	return r, nil
}

// takeGID gives the lowest free group to the volume that is being made in dir.
// Of two nodes that try for one, only one can make its link.
func takeGID(s sharedfs.Store, dir, key string, r gidRange) (int, error) {
	gids := filepath.Join(s.PoolDir, "gids")
	if err := host.MakeDir(gids); err != nil {
		return 0, err
	}
	entries, err := os.ReadDir(gids)
	if err != nil {
		return 0, err
	}
	taken := map[string]bool{}
	for _, entry := range entries {
		taken[entry.Name()] = true
	}
	note := filepath.Join(dir, gidNote)
	for gid := r.least; gid <= r.most; gid++ {
		text := strconv.Itoa(gid)
		if taken[text] {
			continue
		}
		if err := errors.Join(host.IgnoreMissing(os.Remove(note)), os.Symlink(text, note)); err != nil {
			return 0, err
		}
		if err := os.Symlink(key, filepath.Join(gids, text)); !errors.Is(err, fs.ErrExist) {
			return gid, err
		}
	}
	return 0, backends.ErrNoSpace.Errorf("every group from %d to %d has a volume; widen gidMin and gidMax, or delete a volume", r.least, r.most)
}

// releaseGID frees the group of the debris in dir.
func releaseGID(s sharedfs.Store, dir string) error {
	gid, err := os.Readlink(filepath.Join(dir, gidNote))
	if err != nil {
		return host.IgnoreMissing(err)
	}
	link := filepath.Join(s.PoolDir, "gids", filepath.Base(gid))
	if owner, err := os.Readlink(link); err != nil || owner != catalog.KeyOf(dir) {
		return host.IgnoreMissing(err)
	}
	return os.Remove(link)
}

package cephfs

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

const (
	subvolumesDir = "subvolumes"
	dataDir       = "data"

	// subvolumeLink, in a volume's directory of the catalogue, names its subvolume. It
	// is made before that and removed after it, so a killed call leaves nothing that gc cannot find.
	subvolumeLink = "subvolume"

	// With subvolumeAttribute, Ceph refuses snapshots below a directory. A pod's own would keep its volume from being deleted.
	subvolumeAttribute = "ceph.dir.subvolume"
	quotaAttribute     = "ceph.quota.max_bytes"
)

// subvolume holds the files and the snapshots of one volume.
type subvolume struct {
	// name is KEY.ID, and top is the path of that directory through a client.
	name, key, top string
}

// subvolumeNamed checks a name that was read from the filesystem, since directories are removed by it.
func subvolumeNamed(s sharedfs.Store, name string) (subvolume, error) {
	key, id, _ := strings.Cut(name, ".")
	if _, err := backends.Word("")(id); err != nil || !backends.IsKey(key) {
		return subvolume{}, backends.ErrConflict.Errorf("the pool's catalogue is damaged: %s is not the name of a subvolume", backends.Quote(name))
	}
	v := subvolume{name: name, key: key, top: filepath.Join(s.PoolDir, subvolumesDir, name)}
	for _, dir := range []string{filepath.Dir(v.top), v.top, v.dir()} {
		if err := host.CheckDir(dir); err != nil {
			return v, host.IgnoreMissing(err)
		}
	}
	return v, nil
}

// readSubvolume takes a volume's directory in the catalogue. Its error is fs.ErrNotExist if that has no subvolume.
func readSubvolume(s sharedfs.Store, volumeDir string) (subvolume, error) {
	name, err := os.Readlink(filepath.Join(volumeDir, subvolumeLink))
	if err != nil {
		return subvolume{}, err
	}
	return subvolumeNamed(s, name)
}

func (v subvolume) dir() string  { return filepath.Join(v.top, v.key) }
func (v subvolume) data() string { return filepath.Join(v.dir(), dataDir) }

// makeSubvolume gives a draft an empty subvolume, with no quota yet.
func makeSubvolume(s sharedfs.Store, draft, key string) (subvolume, error) {
	const idLength = 8
	v, err := subvolumeNamed(s, key+"."+strings.ToLower(rand.Text()[:idLength]))
	if err != nil {
		return v, err
	}
	if err := os.Symlink(v.name, filepath.Join(draft, subvolumeLink)); err != nil {
		return v, err
	}
	if err := os.MkdirAll(v.data(), 0o700); err != nil {
		return v, err
	}
	host.Checkpoint("subvolume-made")
	err = setAttribute(v.dir(), subvolumeAttribute, "1")
	if errors.Is(err, unix.EINVAL) {
		return v, backends.ErrInvalid.Errorf("Ceph refuses to make a subvolume here (%w); the pool's path must not lie inside another subvolume", err)
	}
	return v, err
}

// setQuota sets the quota twice. Root in a pod can remove the one on the data, but cannot reach
// the one at the top. That one alone would stop writers later, since sizes travel up the tree a level at a time.
func (v subvolume) setQuota(size int64) error {
	for _, dir := range []string{v.top, v.data()} {
		if err := setAttribute(dir, quotaAttribute, strconv.FormatInt(size, 10)); err != nil {
			return err
		}
		// The metadata server replies before it has written its journal.
		if err := host.Sync(dir); err != nil {
			return err
		}
	}
	return nil
}

func setAttribute(dir, name, value string) error {
	err := unix.Lsetxattr(dir, name, []byte(value), 0)
	if errors.Is(err, unix.EACCES) {
		return errLacksRight("set quotas", "p")
	}
	return os.NewSyscallError("setting "+name, err)
}

func errLacksRight(action, flag string) error {
	return backends.ErrDenied.Errorf("the pool's Ceph user may not %s; add the flag %s to its rights on the metadata servers, as in `allow rwps`", action, flag)
}

package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// record says that a volume may be mounted at Dir.
type record struct {
	host.Versioned
	Volume string `json:"volume"`
	Dir    string `json:"dir"`

	// Namespace is the mount namespace in which Dir is to be understood.
	Namespace string `json:"mountNamespace"`

	// Staged marks the mount that Stage made, as opposed to a pod's.
	Staged bool `json:"staged,omitempty"`

	// Ephemeral marks a volume that ends with this mount.
	Ephemeral bool `json:"ephemeral,omitempty"`

	// Job marks a job's mount, which is needed only while the job is alive.
	Job bool `json:"job,omitempty"`

	// Block marks the mount of a raw block volume, for which Dir is a file.
	Block bool `json:"block,omitempty"`
}

// use is a record together with what the kernel says of it.
type use struct {
	record
	id      string
	mounted bool

	// doubt is why nothing is known. Such a use counts as mounted.
	doubt error
}

func targetID(dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return hex.EncodeToString(sum[:16])
}

// holderOf returns the key of the volume that may be mounted at a target, if any.
func (e *Engine) holderOf(id string) (string, error) {
	if err := host.CheckDir(e.path(targetsDir)); err != nil {
		return "", host.IgnoreMissing(err)
	}
	link, err := os.Readlink(e.path(targetsDir, id))
	if err != nil {
		return "", host.IgnoreMissing(err)
	}
	key := filepath.Base(filepath.Dir(link))
	if !backends.IsKey(key) {
		return "", backends.ErrInvalid.Errorf("%s does not lead to a record; remove it", e.path(targetsDir, id))
	}
	return key, nil
}

// writeRecord claims a target for the volume. Of two volumes that race for
// one directory, only one can make the link.
func (h *held) writeRecord(r record) (err error) {
	if r.Namespace, err = host.MountNamespace(); err != nil {
		return err
	}
	id := targetID(r.Dir)
	path := h.path(recordsDir, h.key, id)
	if err := host.MakeDir(h.path(targetsDir)); err != nil {
		return err
	}
	err = os.Symlink(filepath.Join("..", recordsDir, h.key, id), h.path(targetsDir, id))
	if errors.Is(err, fs.ErrExist) {
		var holder string
		if holder, err = h.holderOf(id); err == nil && holder != h.key {
			return occupied(r.Dir)
		}
	}
	if err != nil {
		return err
	}
	if err := host.WriteDocument(path, &r); err != nil {
		if !exists(path) {
			_ = h.removeRecord(id)
		}
		return err
	}
	return nil
}

func occupied(dir string) error {
	return backends.ErrConflict.Errorf("something else is mounted at %s; unmount it first, or use another directory", dir)
}

func (h *held) removeRecord(id string) error {
	for _, name := range []string{id, host.DraftName(id)} {
		if err := host.IgnoreMissing(os.Remove(h.path(recordsDir, h.key, name))); err != nil {
			return err
		}
	}
	if holder, err := h.holderOf(id); holder != h.key {
		return err
	}
	return os.Remove(h.path(targetsDir, id))
}

// uses reads a volume's records. It needs no lock.
func (e *Engine) uses(key string) ([]use, error) {
	entries, err := host.ReadDir(e.path(recordsDir, key))
	if err != nil {
		return nil, err
	}
	namespace, err := host.MountNamespace()
	if err != nil {
		return nil, err
	}
	var uses []use
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		u := use{id: entry.Name()}
		switch err := host.ReadDocument(e.path(recordsDir, key, u.id), &u.record); {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err != nil:
			u.record = record{}
			u.doubt = fmt.Errorf("%w; unmounting its directory clears this record, or remove it if nothing is mounted", err)
		case u.Job:
			u.mounted, u.doubt = isHeld(filepath.Dir(u.Dir))
		default:
			u.mounted, u.doubt = u.isMounted(namespace)
		}
		u.mounted = u.mounted || u.doubt != nil
		uses = append(uses, u)
	}
	return uses, nil
}

// isMounted also asks the namespace that made the record, since a kubelet in a
// container has mounts that gc, run from a shell, does not see.
func (r record) isMounted(ownNamespace string) (bool, error) {
	mounted, err := host.IsMountPoint(r.Dir)
	if mounted || err != nil || r.Namespace == ownNamespace {
		return mounted, err
	}
	return host.IsMountPointIn(r.Namespace, r.Dir)
}

// isReadOnly is for a mount that is visible here.
func (r record) isReadOnly() (bool, error) {
	if r.Block {
		return host.IsDeviceReadOnly(r.Dir)
	}
	return host.IsReadOnly(r.Dir)
}

// podIsGone does not go by Dir itself, which the kubelet also removes after a failed
// mount. If the kubelet's pods directory is not visible here, the pod is taken to exist.
func (r record) podIsGone() bool {
	pod := filepath.Join(r.Dir, "../../..") // only FlexVolume has ephemeral volumes
	return !exists(pod) && exists(filepath.Dir(pod))
}

// inUse explains why a volume with this use cannot be taken away.
func (u use) inUse() error {
	if u.doubt != nil {
		return backends.ErrInUse.Errorf("the volume may be mounted: %w", u.doubt)
	}
	if u.Job {
		return backends.ErrInUse.Errorf("volume %q is being exported or imported; wait for that, or interrupt it", u.Volume)
	}
	return backends.ErrInUse.Errorf("volume %q is mounted at %s; stop its pod, or unmount it, first", u.Volume, u.Dir)
}

// exists is true unless path is known to be absent.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

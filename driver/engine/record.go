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

// record is the file that says that a volume may be mounted at Dir. It is written before the mount and removed after
// the unmount, so only the kernel can say whether the mount exists.
type record struct {
	host.Versioned
	Volume string `json:"volume"`
	Dir    string `json:"dir"`

	// Namespace is the mount namespace of the call that made the record, in which Dir is valid.
	Namespace string `json:"mountNamespace"`

	// Staged marks the mount that Stage made, as opposed to a pod's.
	Staged bool `json:"staged,omitempty"`

	// Ephemeral marks a volume that is deleted when its last mount ends.
	Ephemeral bool `json:"ephemeral,omitempty"`

	// Job marks a job's mount, which is needed only while the job is alive.
	Job bool `json:"job,omitempty"`

	// Block marks the mount of a raw block volume, for which Dir is a file.
	Block bool `json:"block,omitempty"`
}

// mountRef is a record together with whether the kernel really has that mount.
type mountRef struct {
	record
	id      string
	mounted bool

	// statusErr is why the record could not be read or checked. To be safe, such a mountRef counts as mounted.
	statusErr error
}

// targetID returns the file name of the record, and of the link in targets/, for a mount directory.
func targetID(dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return hex.EncodeToString(sum[:16])
}

// keyAtTarget returns the key of the volume that has a record for a target, or "" if none has.
func (e *Engine) keyAtTarget(id string) (string, error) {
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

// writeRecord creates the target's link and then its record. If two volumes race for one directory, only one can create
// the link, and the other gets ErrConflict.
func (lv *lockedVolume) writeRecord(r record) (err error) {
	if r.Namespace, err = host.MountNamespace(); err != nil {
		return err
	}
	id := targetID(r.Dir)
	path := lv.path(recordsDir, lv.key, id)
	if err := host.MakeDir(lv.path(targetsDir)); err != nil {
		return err
	}
	err = os.Symlink(filepath.Join("..", recordsDir, lv.key, id), lv.path(targetsDir, id))
	if errors.Is(err, fs.ErrExist) {
		var owner string
		if owner, err = lv.keyAtTarget(id); err == nil && owner != lv.key {
			return errTargetOccupied(r.Dir)
		}
	}
	if err != nil {
		return err
	}
	if err := host.WriteDocument(path, &r); err != nil {
		if !host.MayExist(path) {
			_ = lv.removeRecord(id)
		}
		return err
	}
	return nil
}

func errTargetOccupied(dir string) error {
	return backends.ErrConflict.Errorf("something else is mounted at %s; unmount it first, or use another directory", dir)
}

func (lv *lockedVolume) removeRecord(id string) error {
	for _, name := range []string{id, host.DraftName(id)} {
		if err := host.IgnoreMissing(os.Remove(lv.path(recordsDir, lv.key, name))); err != nil {
			return err
		}
	}
	if owner, err := lv.keyAtTarget(id); owner != lv.key {
		return err
	}
	return os.Remove(lv.path(targetsDir, id))
}

// mountRefs reads a volume's records, and checks each against the kernel. It does not need the volume's lock.
func (e *Engine) mountRefs(key string) ([]mountRef, error) {
	entries, err := host.ReadDir(e.path(recordsDir, key))
	if err != nil {
		return nil, err
	}
	namespace, err := host.MountNamespace()
	if err != nil {
		return nil, err
	}
	var refs []mountRef
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		ref := mountRef{id: entry.Name()}
		switch err := host.ReadDocument(e.path(recordsDir, key, ref.id), &ref.record); {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err != nil:
			ref.record = record{}
			ref.statusErr = fmt.Errorf("%w; unmounting its directory clears this record, or remove it if nothing is mounted", err)
		case ref.Job:
			ref.mounted, ref.statusErr = isLocked(filepath.Dir(ref.Dir))
		default:
			ref.mounted, ref.statusErr = ref.isMounted(namespace)
		}
		ref.mounted = ref.mounted || ref.statusErr != nil
		refs = append(refs, ref)
	}
	return refs, nil
}

// isMounted reports whether Dir is a mount point, here or in the mount namespace that made the record. A kubelet in a
// container has mounts that gc, run from a shell, does not see.
func (r record) isMounted(ownNamespace string) (bool, error) {
	mounted, err := host.IsMountPoint(r.Dir)
	if mounted || err != nil || r.Namespace == ownNamespace {
		return mounted, err
	}
	return host.IsMountPointIn(r.Namespace, r.Dir)
}

// isReadOnly reports whether the mount is read-only. The mount must be visible in this mount namespace.
func (r record) isReadOnly() (bool, error) {
	if r.Block {
		return host.IsDeviceReadOnly(r.Dir)
	}
	return host.IsReadOnly(r.Dir)
}

// podIsGone reports whether the kubelet has removed the directory of the record's pod. It does not test Dir itself,
// which the kubelet also removes after a failed mount. If the kubelet's pods directory is not visible here, it assumes
// that the pod still exists.
func (r record) podIsGone() bool {
	pod := filepath.Join(r.Dir, "../../..") // only FlexVolume has ephemeral volumes
	return !host.MayExist(pod) && host.MayExist(filepath.Dir(pod))
}

// errInUse returns the ErrInUse that explains why this mount prevents an operation.
func (ref mountRef) errInUse() error {
	if ref.statusErr != nil {
		return backends.ErrInUse.Errorf("the volume may be mounted: %w", ref.statusErr)
	}
	if ref.Job {
		return backends.ErrInUse.Errorf("volume %q is being exported or imported; wait for that, or interrupt it", ref.Volume)
	}
	return backends.ErrInUse.Errorf("volume %q is mounted at %s; stop its pod, or unmount it, first", ref.Volume, ref.Dir)
}

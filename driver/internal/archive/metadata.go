package archive

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// applyHeader sets the owner, mode, attributes and time of a file that is not a directory.
func (u *unpacker) applyHeader(h *tar.Header, n fileRef) error {
	attributes, err := attributesOf(h)
	if err == nil {
		err = u.setMetadata(h, n, attributes)
	}
	if err != nil {
		return err
	}
	return n.setModified(timeOf(h))
}

// setMetadata sets the owner, mode and extended attributes. The owner comes first, because changing it clears the
// set-ID bits and capabilities.
func (u *unpacker) setMetadata(h *tar.Header, n fileRef, attributes map[string]string) (err error) {
	mode := uint32(h.Mode & 0o7777)
	if n.fd >= 0 {
		err = cmp.Or(unix.Fchown(n.fd, h.Uid, h.Gid), unix.Fchmod(n.fd, mode))
	} else if err = unix.Fchownat(n.dir, n.name, h.Uid, h.Gid, unix.AT_SYMLINK_NOFOLLOW); err == nil && h.Typeflag != tar.TypeSymlink {
		err = unix.Fchmodat(n.dir, n.name, mode, 0)
	}
	if err != nil {
		return fmt.Errorf("setting its owner and mode: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(attributes)) {
		if err := u.setAttribute(h.Name, n, name, attributes[name]); err != nil {
			return err
		}
	}
	return nil
}

func (u *unpacker) setAttribute(path string, n fileRef, name, value string) error {
	if belongsToStorage(name) {
		u.note(path, fmt.Sprintf("its attribute %q is another filesystem's own, and is left out", name))
		return nil
	}
	switch err := n.setAttribute(name, value); {
	case errors.Is(err, unix.EOPNOTSUPP) && u.isStrict && name != selinuxLabel:
		return backends.ErrInvalid.Errorf("the new volume's filesystem cannot keep its attribute %q; remove that, or use another pool", name)
	case errors.Is(err, unix.EOPNOTSUPP):
		u.note(path, fmt.Sprintf("this filesystem cannot keep its attribute %q, which is left out", name))
	case errors.Is(err, unix.ENOSPC):
		return fmt.Errorf("setting its attribute %q (ext4 has one block for all of a file's, and xfs has more): %w", name, err)
	case err != nil:
		return fmt.Errorf("setting its attribute %q: %w", name, err)
	}
	return nil
}

func timeOf(h *tar.Header) unix.Timespec {
	return unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())}
}

func (n fileRef) setModified(t unix.Timespec) error {
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(n.dir, n.name, []unix.Timespec{{Nsec: unix.UTIME_OMIT}, t}, unix.AT_SYMLINK_NOFOLLOW))
}

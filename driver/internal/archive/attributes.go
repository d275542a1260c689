package archive

import (
	"archive/tar"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// The prefixes of the pax records for extended attributes. GNU tar writes the first, and bsdtar writes both.
	rawRecord     = "SCHILY.xattr."
	encodedRecord = "LIBARCHIVE.xattr."

	accessACL  = "system.posix_acl_access"
	defaultACL = "system.posix_acl_default"

	// selinuxLabel is set on every new file on a node with SELinux, so even a correct copy may differ from its source
	// in it.
	selinuxLabel = "security.selinux"
)

// aclRecords maps the attributes in which Linux stores ACLs to their pax records.
var aclRecords = map[string]string{accessACL: "SCHILY.acl.access", defaultACL: "SCHILY.acl.default"}

// escapeKey escapes an attribute's name as GNU tar does, because a pax record's key ends at the first "=".
func escapeKey(name string) string {
	return strings.ReplaceAll(strings.ReplaceAll(name, "%", "%25"), "=", "%3D")
}

func unescapeKey(key string) string {
	return strings.ReplaceAll(strings.ReplaceAll(key, "%3D", "="), "%25", "%")
}

// belongsToStorage reports whether an attribute is a filesystem's internal bookkeeping, such as a quota. Those are
// never archived or restored.
func belongsToStorage(name string) bool {
	return slices.ContainsFunc(StoragePrefixes(), func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// StoragePrefixes returns the name prefixes of the attributes that filesystems use internally.
func StoragePrefixes() []string {
	return []string{"trusted.SGI_", "trusted.glusterfs.", "trusted.gfid", "trusted.afr.", "trusted.ec.", "glusterfs.", "ceph.", "quobyte.", "system.nfs4_"}
}

// procPath returns a path for a file that cannot be opened, such as a symlink. Before Linux 6.13, no xattr system call
// takes a directory descriptor and a name.
func (n fileRef) procPath() string { return "/proc/self/fd/" + strconv.Itoa(n.dir) + "/" + n.name }

// readSized makes an xattr call twice: with no buffer, to learn the size, and then with a buffer of that size.
func readSized(call func([]byte) (int, error)) (string, error) {
	for {
		size, err := call(nil)
		if size == 0 || err != nil {
			return "", err
		}
		buffer := make([]byte, size)
		if size, err = call(buffer); !errors.Is(err, unix.ERANGE) {
			return string(buffer[:max(size, 0)]), err
		}
	}
}

func (n fileRef) attributeNames() ([]string, error) {
	list, err := readSized(func(buffer []byte) (int, error) {
		if n.fd >= 0 {
			return unix.Flistxattr(n.fd, buffer)
		}
		return unix.Llistxattr(n.procPath(), buffer)
	})
	if errors.Is(err, unix.EOPNOTSUPP) || err == nil && list == "" {
		return nil, nil
	}
	names := strings.Split(strings.TrimSuffix(list, "\x00"), "\x00")
	slices.Sort(names)
	return names, err
}

func (n fileRef) attribute(name string) (string, error) {
	return readSized(func(buffer []byte) (int, error) {
		if n.fd >= 0 {
			return unix.Fgetxattr(n.fd, name, buffer)
		}
		return unix.Lgetxattr(n.procPath(), name, buffer)
	})
}

func (n fileRef) setAttribute(name, value string) error {
	if n.fd >= 0 {
		return unix.Fsetxattr(n.fd, name, []byte(value), 0)
	}
	return unix.Lsetxattr(n.procPath(), name, []byte(value), 0)
}

// recordAttributes adds a file's extended attributes and ACLs to its header.
func recordAttributes(n fileRef, h *header) error {
	names, err := n.attributeNames()
	if err != nil {
		return fmt.Errorf("listing its extended attributes: %w", err)
	}
	for _, name := range slices.DeleteFunc(names, belongsToStorage) {
		value, err := n.attribute(name)
		switch {
		case errors.Is(err, unix.ENODATA): // it has just been removed
			continue
		case err != nil:
			return fmt.Errorf("reading its attribute %q: %w", name, err)
		case aclRecords[name] != "":
			h.record(aclRecords[name], formatACL([]byte(value)))
		default:
			h.record(rawRecord+escapeKey(name), value)
		}
		if name != selinuxLabel {
			h.attributeSum += combine(sumOf(name), sumOf(value))
		}
	}
	return nil
}

// attributesOf returns a tar entry's extended attributes, including its ACLs in Linux's binary form.
func attributesOf(h *tar.Header) (map[string]string, error) {
	raw, encoded := map[string]string{}, map[string]string{}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, rawRecord); ok {
			raw[unescapeKey(name)] = value
		} else if name, ok := strings.CutPrefix(key, encodedRecord); ok {
			name, nameErr := url.PathUnescape(name)
			decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "="))
			if err := cmp.Or(nameErr, err); err != nil {
				return nil, damaged(err)
			}
			encoded[name] = string(decoded)
		}
	}
	attributes := raw
	if len(encoded) > 0 {
		attributes = encoded // prefer these: bsdtar escapes the names in its raw records differently from GNU tar
	}
	for name, key := range aclRecords {
		// Prefer the attribute, which has numeric IDs. The text may have names from another machine.
		if text := h.PAXRecords[key]; text != "" && attributes[name] == "" {
			acl, err := parseACL(text)
			if err != nil {
				return nil, err
			}
			attributes[name] = string(acl)
		}
	}
	return attributes, nil
}

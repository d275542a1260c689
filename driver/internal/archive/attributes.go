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
	// GNU tar writes an extended attribute in the first form, and bsdtar in both.
	rawRecord     = "SCHILY.xattr."
	encodedRecord = "LIBARCHIVE.xattr."

	accessACL  = "system.posix_acl_access"
	defaultACL = "system.posix_acl_default"

	// selinuxLabel is given to every new file on a node that has SELinux, so a faithful copy may differ in it.
	selinuxLabel = "security.selinux"
)

// aclRecords has the record for each of the attributes in which Linux keeps ACLs.
var aclRecords = map[string]string{accessACL: "SCHILY.acl.access", defaultACL: "SCHILY.acl.default"}

// escapeKey does as GNU tar does, since a record's key ends at the first "=".
func escapeKey(name string) string {
	return strings.ReplaceAll(strings.ReplaceAll(name, "%", "%25"), "=", "%3D")
}

func unescapeKey(key string) string {
	return strings.ReplaceAll(strings.ReplaceAll(key, "%3D", "="), "%25", "%")
}

// belongsToStorage is true of a filesystem's own bookkeeping, such as a quota, which no archive may carry or set.
func belongsToStorage(name string) bool {
	return slices.ContainsFunc(StoragePrefixes(), func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// StoragePrefixes start the names of the attributes that are a filesystem's own.
func StoragePrefixes() []string {
	return []string{"trusted.SGI_", "trusted.glusterfs.", "trusted.gfid", "trusted.afr.", "trusted.ec.", "glusterfs.", "ceph.", "quobyte."}
}

// procPath is for a node that cannot be opened: before Linux 6.13 no call on attributes takes a directory and a name.
func (n node) procPath() string { return "/proc/self/fd/" + strconv.Itoa(n.dir) + "/" + n.name }

// sized makes a call that tells, given no buffer, how large a one it needs.
func sized(call func([]byte) (int, error)) (string, error) {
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

func (n node) attributeNames() ([]string, error) {
	list, err := sized(func(buffer []byte) (int, error) {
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

func (n node) attribute(name string) (string, error) {
	return sized(func(buffer []byte) (int, error) {
		if n.fd >= 0 {
			return unix.Fgetxattr(n.fd, name, buffer)
		}
		return unix.Lgetxattr(n.procPath(), name, buffer)
	})
}

func (n node) setAttribute(name, value string) error {
	if n.fd >= 0 {
		return unix.Fsetxattr(n.fd, name, []byte(value), 0)
	}
	return unix.Lsetxattr(n.procPath(), name, []byte(value), 0)
}

// recordAttributes adds a node's extended attributes and ACLs to its header.
func recordAttributes(n node, h *header) error {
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

// attributesOf returns an entry's extended attributes, with its ACLs as Linux keeps them.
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
		attributes = encoded // bsdtar escapes more of the names in its raw records than GNU tar does
	}
	for name, key := range aclRecords {
		// The attribute has numbers, where the text may have another machine's names.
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

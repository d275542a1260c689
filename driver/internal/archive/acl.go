package archive

import (
	"cmp"
	"encoding/binary"
	"math"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
)

// Linux stores an ACL as a version followed by entries, all little-endian. A tar stores it as text, such as
// "user::rw-,user:7:r--,group::r--,mask::r--,other::---".
const (
	aclVersion    = 2
	aclHeaderSize = 4
	aclEntrySize  = 8
	aclNoID       = math.MaxUint32
)

type aclEntry struct {
	tag, permissions uint16
	id               uint32
}

// aclKind maps a word of the text form to Linux's tags: plain for an entry with no user or group ID, and named, unless
// zero, for one with an ID.
type aclKind struct {
	word         string
	plain, named uint16
}

var aclKinds = []aclKind{{"user", 0x01, 0x02}, {"group", 0x04, 0x08}, {"mask", 0x10, 0}, {"other", 0x20, 0}}

func formatACL(acl []byte) string {
	var entries []string
	for raw := acl[min(aclHeaderSize, len(acl)):]; len(raw) >= aclEntrySize; raw = raw[aclEntrySize:] {
		e := aclEntry{binary.LittleEndian.Uint16(raw), binary.LittleEndian.Uint16(raw[2:]), binary.LittleEndian.Uint32(raw[4:])}
		permissions := []byte("rwx")
		for i := range permissions {
			if e.permissions&(4>>i) == 0 {
				permissions[i] = '-'
			}
		}
		for _, kind := range aclKinds {
			switch e.tag {
			case kind.plain:
				entries = append(entries, kind.word+"::"+string(permissions))
			case kind.named:
				entries = append(entries, kind.word+":"+strconv.FormatUint(uint64(e.id), 10)+":"+string(permissions))
			}
		}
	}
	return strings.Join(entries, ",")
}

func parseACL(text string) ([]byte, error) {
	var entries []aclEntry
	for _, line := range strings.FieldsFunc(text, func(c rune) bool { return c == ',' || c == '\n' }) {
		line, _, _ = strings.Cut(line, "#")
		e, err := parseACLEntry(strings.TrimSpace(line))
		if err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	slices.SortFunc(entries, func(a, b aclEntry) int { return cmp.Or(cmp.Compare(a.tag, b.tag), cmp.Compare(a.id, b.id)) })
	acl := binary.LittleEndian.AppendUint32(nil, aclVersion)
	for _, e := range entries {
		acl = binary.LittleEndian.AppendUint16(acl, e.tag)
		acl = binary.LittleEndian.AppendUint16(acl, e.permissions)
		acl = binary.LittleEndian.AppendUint32(acl, e.id)
	}
	return acl, nil
}

// parseACLEntry parses KIND:WHO:PERMISSIONS. If WHO is a name, bsdtar appends its numeric ID as a fourth field.
func parseACLEntry(text string) (e aclEntry, err error) {
	parts := strings.Split(text, ":")
	k := slices.IndexFunc(aclKinds, func(kind aclKind) bool { return kind.word == parts[0] })
	if k < 0 || len(parts) < 3 || len(parts) > 4 || strings.Trim(parts[2], "rwx-") != "" || parts[1] != "" && aclKinds[k].named == 0 {
		return e, backends.ErrInvalid.Errorf("%s in its ACL is not an entry of a POSIX ACL", backends.Quote(text))
	}
	e = aclEntry{tag: aclKinds[k].plain, id: aclNoID}
	for i, letter := range "rwx" {
		if strings.ContainsRune(parts[2], letter) {
			e.permissions |= 4 >> i
		}
	}
	if who := parts[1]; who != "" {
		if len(parts) == 4 {
			who = parts[3]
		}
		e.tag = aclKinds[k].named
		e.id, err = numberOf(parts[0], who)
	}
	return e, err
}

// numberOf returns the ID of a user or group. It looks a name up on this machine, as GNU tar does.
func numberOf(kind, who string) (uint32, error) {
	if id, err := strconv.ParseUint(who, 10, 32); err == nil {
		return uint32(id), nil
	}
	number := ""
	if kind == "user" {
		if u, err := user.Lookup(who); err == nil {
			number = u.Uid
		}
	} else if g, err := user.LookupGroup(who); err == nil {
		number = g.Gid
	}
	id, err := strconv.ParseUint(number, 10, 32)
	if err != nil {
		return 0, backends.ErrInvalid.Errorf("its ACL names the %s %s, which this node does not know; make the archive with `tar --xattrs --xattrs-include='*'`, which keeps the numbers", kind, backends.Quote(who))
	}
	return uint32(id), nil
}

package archive

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// supplementLine is one line of a supplement, in JSON. A supplement holds what restic does not restore of a tree: the
// root directory's own metadata, the exact position of each file's holes, and hard links between entries that are not
// regular files. Backups store these JSON names, so they must never change.
type supplementLine struct {
	Path []byte `json:"path"`

	// Top is the root directory's metadata. Only the first line has it.
	Top *rootMetadata `json:"top,omitempty"`

	// FirstName is the path of an earlier entry to which this one is a hard link.
	FirstName []byte `json:"firstName,omitempty"`

	// Attribute names an extended attribute that this entry is the first to have. A restore checks it, because restic
	// does not report an attribute that it could not set.
	Attribute string `json:"attribute,omitempty"`

	// If none of the above is set, the entry is a sparse file. Data holds the offset and length of each of its data
	// extents.
	Data [][2]int64 `json:"data,omitempty"`
}

type rootMetadata struct {
	UID         int   `json:"uid"`
	GID         int   `json:"gid"`
	Mode        int64 `json:"mode"`
	Seconds     int64 `json:"seconds"`
	Nanoseconds int64 `json:"nanoseconds"`

	// Attributes are pairs of name and value.
	Attributes [][2][]byte `json:"attributes,omitempty"`
}

// WriteSupplement writes a tree's supplement, and notes what a backup will still not preserve.
func WriteSupplement(ctx context.Context, dir string, w io.Writer, o Options) (t Totals, err error) {
	lines, firstNames := json.NewEncoder(w), map[fileID]string{}
	seen := attributeSamples{}
	err = walk(ctx, dir, o, func(f *walkEntry) (err error) {
		line, id := supplementLine{Path: []byte(f.path)}, fileID{f.stat.Dev, f.stat.Ino}
		if f.kind() == unix.S_IFSOCK {
			o.note(f.path, "a backup cannot hold a socket, so it is left out")
			return nil
		}
		if t.Entries++; t.Entries == 1 {
			line.Top, err = describeRoot(f)
			return cmp.Or(err, lines.Encode(line))
		}
		if line.FirstName = []byte(firstNames[id]); len(line.FirstName) > 0 {
			return lines.Encode(line)
		}
		if f.stat.Nlink > 1 && f.kind() != unix.S_IFDIR {
			firstNames[id] = f.path
		}
		if err := seen.add(f, lines, o); err != nil || f.kind() != unix.S_IFREG {
			return err
		}
		extents, _, err := dataExtents(f.fd, f.stat.Size)
		if t.Bytes += lengthOf(extents); err != nil || lengthOf(extents) == f.stat.Size {
			return err
		}
		for _, e := range extents {
			line.Data = append(line.Data, [2]int64{e.offset, e.length})
		}
		return lines.Encode(line)
	})
	return t, err
}

// attributeSamples maps each attribute's name to the path of one entry that has it.
type attributeSamples map[string]string

func (s attributeSamples) add(f *walkEntry, lines *json.Encoder, o Options) (err error) {
	const most = 100
	names, _ := f.attributeNames() // restic itself fails on attributes that cannot be read
	for _, name := range slices.DeleteFunc(names, belongsToStorage) {
		if !utf8.ValidString(name) {
			o.note(f.path, fmt.Sprintf("restic changes the name of its attribute %q, which is not UTF-8", name))
		} else if s[name] == "" && len(s) < most {
			s[name], err = f.path, cmp.Or(err, lines.Encode(supplementLine{Path: []byte(f.path), Attribute: name}))
		}
	}
	return err
}

func describeRoot(f *walkEntry) (*rootMetadata, error) {
	top := &rootMetadata{UID: int(f.stat.Uid), GID: int(f.stat.Gid), Mode: int64(f.stat.Mode & 0o7777), Seconds: f.stat.Mtim.Sec, Nanoseconds: f.stat.Mtim.Nsec}
	names, err := f.attributeNames()
	for _, name := range slices.DeleteFunc(names, belongsToStorage) {
		value, readErr := f.attribute(name)
		top.Attributes, err = append(top.Attributes, [2][]byte{[]byte(name), []byte(value)}), cmp.Or(err, readErr)
	}
	return top, err
}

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

// A supplement is what restic does not give back of a tree: the top directory's own
// metadata, just where each file's holes are, and the hard links between entries that
// are not regular files. It is one line of JSON for each. Backups store these names, so they never change.
type supplementLine struct {
	Path []byte `json:"path"`

	// Top is set in the first line alone.
	Top *topDirectory `json:"top,omitempty"`

	// FirstName is another name of the entry.
	FirstName []byte `json:"firstName,omitempty"`

	// Attribute is one that this entry is the first to have. restic does not say if it has had to leave it out.
	Attribute string `json:"attribute,omitempty"`

	// With none of those, the entry is a file with holes. Data has the offset and the length of each other part.
	Data [][2]int64 `json:"data,omitempty"`
}

type topDirectory struct {
	UID         int   `json:"uid"`
	GID         int   `json:"gid"`
	Mode        int64 `json:"mode"`
	Seconds     int64 `json:"seconds"`
	Nanoseconds int64 `json:"nanoseconds"`

	// Attributes are pairs of name and value.
	Attributes [][2][]byte `json:"attributes,omitempty"`
}

// WriteSupplement writes that of a tree, and notes what a backup will lack even so.
func WriteSupplement(ctx context.Context, dir string, w io.Writer, o Options) (t Totals, err error) {
	lines, firstNames := json.NewEncoder(w), map[fileID]string{}
	seen := attributeSamples{}
	err = walk(ctx, dir, o, func(f *found) (err error) {
		line, id := supplementLine{Path: []byte(f.path)}, fileID{f.stat.Dev, f.stat.Ino}
		if f.kind() == unix.S_IFSOCK {
			o.note(f.path, "a backup cannot hold a socket, so it is left out")
			return nil
		}
		if t.Entries++; t.Entries == 1 {
			line.Top, err = describeTop(f)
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

// attributeSamples has, by an attribute's name, the path of one entry that has it.
type attributeSamples map[string]string

func (s attributeSamples) add(f *found, lines *json.Encoder, o Options) (err error) {
	const most = 100
	names, _ := f.attributeNames() // restic fails on what cannot be read
	for _, name := range slices.DeleteFunc(names, belongsToStorage) {
		if !utf8.ValidString(name) {
			o.note(f.path, fmt.Sprintf("restic changes the name of its attribute %q, which is not UTF-8", name))
		} else if s[name] == "" && len(s) < most {
			s[name], err = f.path, cmp.Or(err, lines.Encode(supplementLine{Path: []byte(f.path), Attribute: name}))
		}
	}
	return err
}

func describeTop(f *found) (*topDirectory, error) {
	top := &topDirectory{UID: int(f.stat.Uid), GID: int(f.stat.Gid), Mode: int64(f.stat.Mode & 0o7777), Seconds: f.stat.Mtim.Sec, Nanoseconds: f.stat.Mtim.Nsec}
	names, err := f.attributeNames()
	for _, name := range slices.DeleteFunc(names, belongsToStorage) {
		value, readErr := f.attribute(name)
		top.Attributes, err = append(top.Attributes, [2][]byte{[]byte(name), []byte(value)}), cmp.Or(err, readErr)
	}
	return top, err
}

package archive

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"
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

	// FirstName is another name of the entry. Without it, the entry is a file with holes.
	FirstName []byte `json:"firstName,omitempty"`

	// Data has the offset and the length of each part that is not a hole.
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
		names, _ := f.attributeNames() // restic fails on what cannot be read
		if i := slices.IndexFunc(names, func(name string) bool { return !utf8.ValidString(name) }); i >= 0 {
			o.note(f.path, fmt.Sprintf("restic changes the name of its attribute %q, which is not UTF-8", names[i]))
		}
		if f.kind() != unix.S_IFREG {
			return nil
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

func describeTop(f *found) (*topDirectory, error) {
	top := &topDirectory{UID: int(f.stat.Uid), GID: int(f.stat.Gid), Mode: int64(f.stat.Mode & 0o7777), Seconds: f.stat.Mtim.Sec, Nanoseconds: f.stat.Mtim.Nsec}
	names, err := f.attributeNames()
	for _, name := range slices.DeleteFunc(names, belongsToStorage) {
		value, readErr := f.attribute(name)
		top.Attributes, err = append(top.Attributes, [2][]byte{[]byte(name), []byte(value)}), cmp.Or(err, readErr)
	}
	return top, err
}

// ApplySupplement completes a tree that restic has restored. It changes no file's content, even
// if the two were taken at different times. changingSince is zero unless that may be so.
func ApplySupplement(ctx context.Context, dir string, r io.Reader, changingSince time.Time, o Options) error {
	top, holes, links, err := readSupplement(r)
	if err != nil {
		return fmt.Errorf("the list of its holes and links is damaged: %w", err)
	}
	u := &unpacker{Options: o}
	defer u.place.close()
	if err := u.place.open(dir); err != nil {
		return err
	}
	for _, path := range slices.Sorted(maps.Keys(links)) {
		if err := cmp.Or(ctx.Err(), u.relink(links[path], path)); err != nil {
			return at(path, err)
		}
	}
	// All holes are made before any is filled, since the volume may have been nearly full.
	for _, isFilling := range []bool{false, true} {
		err := walk(ctx, dir, Options{}, func(f *found) error {
			data, hasHoles := holes[cmp.Or(links[f.path], f.path)]
			modified := time.Unix(f.stat.Mtim.Unix())
			switch {
			case f.kind() != unix.S_IFREG, !isFilling && !hasHoles:
				return nil
			case isFilling && !changingSince.IsZero() && modified.After(changingSince.Add(-time.Second)) && modified.Before(time.Now()):
				return nil // it may have gained a vast hole
			case !hasHoles:
				data = []extent{{0, f.stat.Size}}
			}
			return u.matchHoles(ctx, f, data, isFilling)
		})
		if err != nil {
			return err
		}
	}
	attributes := map[string]string{}
	for _, pair := range top.Attributes {
		attributes[string(pair[0])] = string(pair[1])
	}
	n := node{dir: u.place.current().fd, name: ".", fd: u.place.current().fd}
	if err := u.setMetadata(&tar.Header{Name: "./", Uid: top.UID, Gid: top.GID, Mode: top.Mode}, n, attributes); err != nil {
		return at("./", err)
	}
	return n.setModified(unix.Timespec{Sec: top.Seconds, Nsec: top.Nanoseconds})
}

// readSupplement returns each file's data, and each further name's first one, by path.
func readSupplement(r io.Reader) (top *topDirectory, holes map[string][]extent, links map[string]string, err error) {
	holes, links = map[string][]extent{}, map[string]string{}
	for lines := json.NewDecoder(r); ; {
		var line supplementLine
		switch err := lines.Decode(&line); {
		case errors.Is(err, io.EOF) && top != nil:
			return top, holes, links, nil
		case err != nil:
			return nil, nil, nil, err
		case line.Top != nil:
			top = line.Top
		case len(line.FirstName) > 0:
			links[string(line.Path)] = string(line.FirstName)
		default:
			var data []extent
			for _, pair := range line.Data {
				data = append(data, extent{pair[0], pair[1]})
			}
			holes[string(line.Path)] = data
		}
	}
}

// relink makes two names one entry. It leaves regular files, which restic has linked, and names that have since gone their own ways.
func (u *unpacker) relink(firstName, otherName string) error {
	first, firstErr := split(firstName)
	other, otherErr := split(otherName)
	if err := cmp.Or(firstErr, otherErr); err != nil {
		return err
	}
	err := u.place.withParentOf(first, func(firstDir int, firstName string) error {
		return u.place.withParentOf(other, func(dir int, name string) error {
			var a, b, parent unix.Stat_t
			err := cmp.Or(unix.Fstatat(firstDir, firstName, &a, unix.AT_SYMLINK_NOFOLLOW), unix.Fstatat(dir, name, &b, unix.AT_SYMLINK_NOFOLLOW), unix.Fstat(dir, &parent))
			if kind := a.Mode & unix.S_IFMT; err != nil || kind == unix.S_IFREG || kind == unix.S_IFDIR || a.Ino == b.Ino ||
				a.Mode != b.Mode || a.Rdev != b.Rdev || a.Mtim != b.Mtim {
				return err
			}
			// Two links that were made in one tick of the clock may still differ.
			target, _ := readLink(node{dir: firstDir, name: firstName})
			if otherTarget, _ := readLink(node{dir: dir, name: name}); otherTarget != target {
				return nil
			}
			return cmp.Or(unix.Unlinkat(dir, name, 0), unix.Linkat(firstDir, firstName, dir, name, 0), node{dir: dir, name: "."}.setModified(parent.Mtim))
		})
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	return err
}

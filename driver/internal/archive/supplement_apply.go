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

	"golang.org/x/sys/unix"
)

// ApplySupplement completes a tree that restic has restored. It never changes a file's contents, even if the supplement
// and the files were read at different times. If that is possible, as for a live backup, changingSince is when the
// backup began; otherwise it is zero.
func ApplySupplement(ctx context.Context, dir string, r io.Reader, changingSince time.Time, o Options) error {
	s, err := readSupplement(r)
	if err != nil {
		return fmt.Errorf("the list of its holes and links is damaged: %w", err)
	}
	u := &unpacker{Options: o}
	defer u.dirs.close()
	if err := u.dirs.open(dir); err != nil {
		return err
	}
	for _, path := range slices.Sorted(maps.Keys(s.links)) {
		if err := cmp.Or(ctx.Err(), u.relink(s.links[path], path)); err != nil {
			return at(path, err)
		}
	}
	// Punch all holes before filling any, since the volume may be nearly full.
	for _, isFilling := range []bool{false, true} {
		err := walk(ctx, dir, Options{}, func(f *walkEntry) error {
			data, hasHoles := s.holes[cmp.Or(s.links[f.path], f.path)]
			modified := time.Unix(f.stat.Mtim.Unix())
			switch {
			case f.kind() != unix.S_IFREG, !isFilling && !hasHoles:
				return nil
			case isFilling && !changingSince.IsZero() && modified.After(changingSince.Add(-time.Second)) && modified.Before(time.Now()):
				return nil // it changed during the backup, and may have gained a huge hole
			case !hasHoles:
				data = []extent{{0, f.stat.Size}}
			}
			return u.matchHoles(ctx, f, data, isFilling)
		})
		if err != nil {
			return err
		}
	}
	u.noteLost(s.samples)
	attributes := map[string]string{}
	for _, pair := range s.top.Attributes {
		attributes[string(pair[0])] = string(pair[1])
	}
	n := fileRef{dir: u.dirs.current().fd, name: ".", fd: u.dirs.current().fd}
	if err := u.setMetadata(&tar.Header{Name: "./", Uid: s.top.UID, Gid: s.top.GID, Mode: s.top.Mode}, n, attributes); err != nil {
		return at("./", err)
	}
	return n.setModified(unix.Timespec{Sec: s.top.Seconds, Nsec: s.top.Nanoseconds})
}

// supplement is a parsed supplement. holes has each sparse file's data extents, and links has each hard link's first
// path.
type supplement struct {
	top     *rootMetadata
	holes   map[string][]extent
	links   map[string]string
	samples attributeSamples
}

func readSupplement(r io.Reader) (supplement, error) {
	s := supplement{holes: map[string][]extent{}, links: map[string]string{}, samples: attributeSamples{}}
	for lines := json.NewDecoder(r); ; {
		var line supplementLine
		switch err := lines.Decode(&line); {
		case errors.Is(err, io.EOF) && s.top != nil:
			return s, nil
		case err != nil:
			return s, err
		case line.Top != nil:
			s.top = line.Top
		case len(line.FirstName) > 0:
			s.links[string(line.Path)] = string(line.FirstName)
		case line.Attribute != "":
			s.samples[line.Attribute] = string(line.Path)
		default:
			var data []extent
			for _, pair := range line.Data {
				data = append(data, extent{pair[0], pair[1]})
			}
			s.holes[string(line.Path)] = data
		}
	}
}

func (u *unpacker) noteLost(samples attributeSamples) {
	for _, attribute := range slices.Sorted(maps.Keys(samples)) {
		path, _ := split(samples[attribute]) // an invalid path is simply not found
		err := u.dirs.withParentOf(path, func(dir int, name string) error {
			_, err := fileRef{dir: dir, name: name, fd: -1}.attribute(attribute)
			return err
		})
		if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.ENODATA) {
			u.note(samples[attribute], fmt.Sprintf("this filesystem cannot keep its attribute %q, which is left out here and on any other entry", attribute))
		}
	}
}

// relink makes two paths hard links to one inode. It skips regular files, which restic has linked already, and paths
// that are no longer the same file.
func (u *unpacker) relink(firstName, otherName string) error {
	first, firstErr := split(firstName)
	other, otherErr := split(otherName)
	if err := cmp.Or(firstErr, otherErr); err != nil {
		return err
	}
	err := u.dirs.withParentOf(first, func(firstDir int, firstName string) error {
		return u.dirs.withParentOf(other, func(dir int, name string) error {
			var a, b, parent unix.Stat_t
			err := cmp.Or(unix.Fstatat(firstDir, firstName, &a, unix.AT_SYMLINK_NOFOLLOW), unix.Fstatat(dir, name, &b, unix.AT_SYMLINK_NOFOLLOW), unix.Fstat(dir, &parent))
			if kind := a.Mode & unix.S_IFMT; err != nil || kind == unix.S_IFREG || kind == unix.S_IFDIR || a.Ino == b.Ino ||
				a.Mode != b.Mode || a.Rdev != b.Rdev || a.Mtim != b.Mtim {
				return err
			}
			// Two symlinks that were created in the same clock tick may still have different targets.
			target, _ := readLink(fileRef{dir: firstDir, name: firstName})
			if otherTarget, _ := readLink(fileRef{dir: dir, name: name}); otherTarget != target {
				return nil
			}
			return cmp.Or(unix.Unlinkat(dir, name, 0), unix.Linkat(firstDir, firstName, dir, name, 0), fileRef{dir: dir, name: "."}.setModified(parent.Mtim))
		})
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	return err
}

package archive

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const dirFlags = unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC

// place is the chain of open directories from the top to where Unpack is. Entries
// may come in any order: a directory that is entered again is finished again.
type place struct {
	levels []*level

	// finish is called on each directory as it is left.
	finish func(*level) error
}

// level is an open directory, with what it is to have once it is left.
type level struct {
	name       string
	fd         int
	modified   unix.Timespec
	defaultACL string
}

// split returns the names in an entry's path. As tar does, it takes an absolute one to start at the top.
func split(path string) ([]string, error) {
	names := slices.DeleteFunc(strings.Split(path, "/"), func(name string) bool { return name == "" || name == "." })
	if slices.Contains(names, "..") {
		return nil, backends.ErrInvalid.Errorf(`the path %s has "..", and could lead out of the volume`, quote(path))
	}
	return names, nil
}

func (p *place) open(dir string) error {
	fd, err := openat(unix.AT_FDCWD, dir, dirFlags, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	return p.push(".", fd)
}

func (p *place) current() *level { return p.levels[len(p.levels)-1] }

func (p *place) path() (path string) {
	for _, l := range p.levels {
		path += l.name + "/"
	}
	return path
}

// push takes away the directory's default ACL for now, or new entries would inherit it.
func (p *place) push(name string, fd int) (err error) {
	l := &level{name: name, fd: fd}
	p.levels = append(p.levels, l)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	l.modified = stat.Mtim
	if l.defaultACL, err = (node{fd: fd}).attribute(defaultACL); l.defaultACL != "" {
		err = unix.Fremovexattr(fd, defaultACL)
	}
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return err
}

// enter moves to a directory, and makes those on the way that are missing.
// With replace, the last takes the place of anything else that has its name.
func (p *place) enter(path []string, replace bool) (*level, error) {
	if len(path) > MaxDepth {
		return nil, errTooDeep
	}
	common := 0
	for common < min(len(path), len(p.levels)-1) && p.levels[common+1].name == path[common] {
		common++
	}
	if err := p.leaveBelow(common + 1); err != nil {
		return nil, err
	}
	for i, name := range path[common:] {
		fd, err := openDir(p.current().fd, name, replace && common+i == len(path)-1)
		if errors.Is(err, unix.ENOTDIR) {
			return nil, backends.ErrInvalid.Errorf("its path leads through %s, which is a symbolic link or a file", quote(p.path()+name))
		} else if err != nil {
			return nil, err
		}
		if err := p.push(name, fd); err != nil {
			return nil, err
		}
	}
	return p.current(), nil
}

func openDir(parent int, name string, replace bool) (int, error) {
	fd, err := openat(parent, name, dirFlags, 0)
	if errors.Is(err, unix.ENOENT) || replace && errors.Is(err, unix.ENOTDIR) {
		if err := (node{dir: parent, name: name}).create(func() error { return unix.Mkdirat(parent, name, 0o755) }); err != nil {
			return -1, err
		}
		return openat(parent, name, dirFlags, 0)
	}
	return fd, err
}

func (p *place) leaveBelow(depth int) error {
	for len(p.levels) > depth {
		if err := p.finish(p.current()); err != nil {
			return at(p.path(), err)
		}
		unix.Close(p.current().fd)
		p.levels = p.levels[:len(p.levels)-1]
	}
	return nil
}

func (p *place) leaveAll() error { return p.leaveBelow(0) }

func (p *place) close() {
	for _, l := range p.levels {
		unix.Close(l.fd)
	}
}

// withParentOf gives op the directory that holds a path, without moving there.
func (p *place) withParentOf(path []string, op func(dir int, name string) error) error {
	if len(path) == 0 || len(path) > MaxDepth+1 {
		return unix.ENOENT
	}
	dir := p.levels[0].fd
	for _, name := range path[:len(path)-1] {
		next, err := openat(dir, name, dirFlags|unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer unix.Close(next)
		dir = next
	}
	return op(dir, path[len(path)-1])
}

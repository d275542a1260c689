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

// dirStack is the chain of open directories from the root to the one that Unpack is in. Entries may come in any order:
// a directory that is entered again is also finished again.
type dirStack struct {
	levels []*level

	// finish is called on each directory as it is left.
	finish func(*level) error
}

// level is one open directory, with the time and default ACL to give it when it is left.
type level struct {
	name       string
	fd         int
	modified   unix.Timespec
	defaultACL string
}

// split returns the components of an entry's path. Like tar, it treats an absolute path as relative to the root.
func split(path string) ([]string, error) {
	names := slices.DeleteFunc(strings.Split(path, "/"), func(name string) bool { return name == "" || name == "." })
	if slices.Contains(names, "..") {
		return nil, backends.ErrInvalid.Errorf(`the path %s has "..", and could lead out of the volume`, quote(path))
	}
	return names, nil
}

func (p *dirStack) open(dir string) error {
	fd, err := openat(unix.AT_FDCWD, dir, dirFlags, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	return p.push(".", fd)
}

func (p *dirStack) current() *level { return p.levels[len(p.levels)-1] }

func (p *dirStack) path() (path string) {
	for _, l := range p.levels {
		path += l.name + "/"
	}
	return path
}

// push adds a directory to the stack. It removes the directory's default ACL until it is left, or new entries would
// inherit that.
func (p *dirStack) push(name string, fd int) (err error) {
	l := &level{name: name, fd: fd}
	p.levels = append(p.levels, l)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	l.modified = stat.Mtim
	if l.defaultACL, err = (fileRef{fd: fd}).attribute(defaultACL); l.defaultACL != "" {
		err = unix.Fremovexattr(fd, defaultACL)
	}
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return err
}

// enter changes to a directory, and creates any missing ones on the way. With replace, the last directory replaces a
// file of the same name.
func (p *dirStack) enter(path []string, replace bool) (*level, error) {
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
		if err := (fileRef{dir: parent, name: name}).create(func() error { return unix.Mkdirat(parent, name, 0o755) }); err != nil {
			return -1, err
		}
		return openat(parent, name, dirFlags, 0)
	}
	return fd, err
}

func (p *dirStack) leaveBelow(depth int) error {
	for len(p.levels) > depth {
		if err := p.finish(p.current()); err != nil {
			return at(p.path(), err)
		}
		unix.Close(p.current().fd)
		p.levels = p.levels[:len(p.levels)-1]
	}
	return nil
}

func (p *dirStack) leaveAll() error { return p.leaveBelow(0) }

func (p *dirStack) close() {
	for _, l := range p.levels {
		unix.Close(l.fd)
	}
}

// withParentOf calls op with the parent directory and the last name of a path, without changing the stack.
func (p *dirStack) withParentOf(path []string, op func(dir int, name string) error) error {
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

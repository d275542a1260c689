package engine

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// mountOption is one word that a PV or a class may have. The list has none that
// gives a pod more rights, names a path, or weakens what survives a crash.
type mountOption struct {
	name string

	// As for mount(8), a later word overrides an earlier one.
	set, clear uintptr

	// ofFilesystem marks an option that all mounts of a device share, and that a directory cannot have.
	ofFilesystem bool
}

const (
	atimeFlags      = unix.MS_NOATIME | unix.MS_RELATIME | unix.MS_STRICTATIME
	filesystemFlags = unix.MS_SYNCHRONOUS | unix.MS_DIRSYNC | unix.MS_LAZYTIME
)

var allowedMountOptions = []mountOption{
	{name: "defaults"},
	{name: "ro", set: unix.MS_RDONLY},
	{name: "rw", clear: unix.MS_RDONLY},
	{name: "noatime", set: unix.MS_NOATIME, clear: atimeFlags},
	{name: "relatime", set: unix.MS_RELATIME, clear: atimeFlags},
	{name: "strictatime", set: unix.MS_STRICTATIME, clear: atimeFlags},
	{name: "atime", clear: unix.MS_NOATIME},
	{name: "nodiratime", set: unix.MS_NODIRATIME},
	{name: "diratime", clear: unix.MS_NODIRATIME},
	{name: "noexec", set: unix.MS_NOEXEC},
	{name: "exec", clear: unix.MS_NOEXEC},
	{name: "nosuid"}, // every mount has it, and the next
	{name: "nodev"},
	{name: "_netdev"}, // it is only for fstab
	{name: "async", clear: unix.MS_SYNCHRONOUS},
	{name: "sync", set: unix.MS_SYNCHRONOUS, ofFilesystem: true},
	{name: "dirsync", set: unix.MS_DIRSYNC, ofFilesystem: true},
	{name: "lazytime", set: unix.MS_LAZYTIME, ofFilesystem: true},
	{name: "discard", ofFilesystem: true},
	{name: "nodiscard", ofFilesystem: true},
	{name: "nouuid", ofFilesystem: true},
	{name: "errors=remount-ro", ofFilesystem: true},
}

// mountOptions is a list that has been checked.
type mountOptions struct {
	flags uintptr
	words []string
}

// mountOptionsOf checks a request's. None of the caller's text goes on to the kernel.
func (e *Engine) mountOptionsOf(r Request) (o mountOptions, err error) {
	for word := range strings.SplitSeq(r.MountOptions, ",") {
		if word = strings.TrimSpace(word); word == "" {
			continue
		}
		i := slices.IndexFunc(allowedMountOptions, func(known mountOption) bool { return known.name == word })
		switch {
		case r.Pod != nil && !IsPV(r.Name):
			return o, backends.ErrDenied.Errorf("a pod's own volume may not set mountOptions; use a claim, or a PersistentVolume with a dot in its name")
		case i < 0:
			return o, backends.ErrInvalid.Errorf("mountOptions: %s is not allowed; use any of %s", backends.Quote(word), e.listMountOptions())
		case allowedMountOptions[i].ofFilesystem && !e.pool.Kind.Block:
			return o, backends.ErrInvalid.Errorf("mountOptions: %s is for a whole filesystem, and the backend %s gives each volume a directory; remove it", word, e.pool.Kind.Name)
		}
		o.flags = o.flags&^allowedMountOptions[i].clear | allowedMountOptions[i].set
		o.words = append(o.words, word)
	}
	return o, nil
}

func (e *Engine) listMountOptions() string {
	var names []string
	for _, o := range allowedMountOptions {
		if !o.ofFilesystem || e.pool.Kind.Block {
			names = append(names, o.name)
		}
	}
	return strings.Join(names, ", ")
}

// forFilesystem returns the words that ext4 or xfs takes as text. ext4 has no check
// of UUIDs to turn off, and xfs shuts down after errors by itself.
func (o mountOptions) forFilesystem(fsType string) (words []string) {
	for _, word := range o.words {
		if word == "discard" || word == "nodiscard" || word == "nouuid" && fsType == "xfs" || word == "errors=remount-ro" && fsType == "ext4" {
			words = append(words, word)
		}
	}
	return words
}

// checkSyncs refuses a writer that has asked for synchronous writes, and has joined a filesystem that
// was mounted without them. The kernel would say nothing. The other shared options promise nothing about data.
func (s *staged) checkSyncs() error {
	if !s.isShared || s.options.flags&(unix.MS_SYNCHRONOUS|unix.MS_DIRSYNC) == 0 {
		return nil
	}
	mounts, err := mountsByDir()
	if err != nil {
		return err
	}
	var has []string
	if m := mounts[host.FollowLinks(s.dir)]; m != nil {
		has = strings.Split(m.VFSOptions, ",")
	}
	if slices.Contains(has, "sync") || s.options.flags&unix.MS_SYNCHRONOUS == 0 && slices.Contains(has, "dirsync") {
		return nil
	}
	return backends.ErrConflict.Errorf("volume %q is mounted without sync or dirsync, which all of its mounts share; unmount it everywhere first", s.volume.Labels.Name)
}

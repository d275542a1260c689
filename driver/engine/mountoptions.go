package engine

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// mountOption is one mount option that a PV or a StorageClass may have. No option is allowed that gives a pod more
// privileges, names a path, or weakens what survives a crash.
type mountOption struct {
	name string

	// set and clear are the flags that the option changes. As with mount(8), a later option overrides an earlier one.
	set, clear uintptr

	// perFilesystem marks an option that all mounts of a device share. A volume that is a directory cannot have it.
	perFilesystem bool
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
	{name: "nosuid"}, // nosuid and nodev are always set
	{name: "nodev"},
	{name: "_netdev"}, // it means something only in fstab
	{name: "async", clear: unix.MS_SYNCHRONOUS},
	{name: "sync", set: unix.MS_SYNCHRONOUS, perFilesystem: true},
	{name: "dirsync", set: unix.MS_DIRSYNC, perFilesystem: true},
	{name: "lazytime", set: unix.MS_LAZYTIME, perFilesystem: true},
	{name: "discard", perFilesystem: true},
	{name: "nodiscard", perFilesystem: true},
	{name: "nouuid", perFilesystem: true},
	{name: "errors=remount-ro", perFilesystem: true},
}

// mountOptions is a parsed and validated list of mount options.
type mountOptions struct {
	flags uintptr
	words []string
}

// mountOptionsOf parses a request's mount options. Only exact matches of allowedMountOptions pass, so no free text
// reaches the kernel.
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
		case allowedMountOptions[i].perFilesystem && !e.pool.Kind.Block:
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
		if !o.perFilesystem || e.pool.Kind.Block {
			names = append(names, o.name)
		}
	}
	return strings.Join(names, ", ")
}

// forFilesystem returns the options that are passed to ext4 or xfs as text. nouuid is dropped for ext4, which does not
// check UUIDs, and errors=remount-ro for xfs, which shuts down after errors by itself.
func (o mountOptions) forFilesystem(fsType string) (words []string) {
	for _, word := range o.words {
		if word == "discard" || word == "nodiscard" || word == "nouuid" && fsType == "xfs" || word == "errors=remount-ro" && fsType == "ext4" {
			words = append(words, word)
		}
	}
	return words
}

// checkSyncOptions refuses a mount that asks for sync or dirsync if the filesystem is already mounted without it,
// because the kernel would silently ignore the option. The other per-filesystem options do not affect durability, so
// they are not checked.
func (w *workMount) checkSyncOptions() error {
	if !w.mountedElsewhere || w.options.flags&(unix.MS_SYNCHRONOUS|unix.MS_DIRSYNC) == 0 {
		return nil
	}
	mounts, err := mountsByDir()
	if err != nil {
		return err
	}
	var has []string
	if m := mounts[host.FollowLinks(w.dir)]; m != nil {
		has = strings.Split(m.VFSOptions, ",")
	}
	if slices.Contains(has, "sync") || w.options.flags&unix.MS_SYNCHRONOUS == 0 && slices.Contains(has, "dirsync") {
		return nil
	}
	return backends.ErrConflict.Errorf("volume %q is mounted without sync or dirsync, which all of its mounts share; unmount it everywhere first", w.volume.Labels.Name)
}

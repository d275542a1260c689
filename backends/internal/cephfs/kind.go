package cephfs

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/backends/internal/clientoption"
	"stowage/backends/internal/sharedfs"
)

const name = "cephfs"

// Kind describes the backend.
func Kind() backends.Kind {
	// Not among them: recover_session, with which an evicted client drops its cached writes and carries on.
	mountOption := clientoption.Named("ms_mode", "rxbounce", "read_from_replica", "crush_location", "rsize", "wsize", "rasize",
		"caps_max", "readdir_max_entries", "readdir_max_bytes", "acl", "noacl", "rbytes", "norbytes", "dcache", "nodcache", "noasyncreaddir", "wsync", "nowsync")
	return backends.Kind{
		Name:           name,
		Summary:        "A CephFS subvolume with a quota and snapshots, on any number of nodes at once",
		Reach:          backends.ManyNodes,
		EnforcesSize:   true,
		KeepsOwnership: true,
		NeedsNetwork:   true,
		Options: backends.Options{
			cephconn.MonitorsOption(),
			cephconn.UserOption("the rights rwps on path"),
			cephconn.KeyFileOption(),
			{Name: "fsName", Scope: backends.PoolScope, Locates: true, Parse: backends.Word("-_."), Help: "The filesystem, if it is not the cluster's default one"},
			{
				Name: "path", Scope: backends.PoolScope, Locates: true, Parse: parsePath,
				Help: "The directory of the filesystem to provision in, such as /. Without it the pool serves only existing storage",
			},
			{Name: "mounter", Scope: backends.PoolScope, Default: "kernel", Parse: backends.OneOf("kernel", "fuse"), Help: "The client: kernel, or fuse for ceph-fuse"},
			{Name: "mountOptions", Scope: backends.PoolScope, List: true, Parse: mountOption, Help: "Options of the kernel's client, such as ms_mode=secure"},
			backends.RecursiveFSGroupOption,
			backends.ModeOption,
		},
		New: newBackend,
	}
}

func newBackend(c backends.Config) (backends.Backend, error) {
	fs := filesystem{Config: c, states: cephconn.NewStates(c)}
	if fs.usesFUSE() && c.Settings["mountOptions"] != "" {
		return nil, backends.ErrInvalid.Errorf("mountOptions is only for the mounter kernel, and fuse would ignore it; remove one of the two from pool.yaml")
	}
	traits := sharedfs.Traits{Backend: name, FUSE: fs.usesFUSE(), SlowToStart: fs.usesFUSE()}
	return backend{Backend: sharedfs.New(c, fs.states, fs, traits), fs: fs}, nil
}

// parsePath returns a directory of the filesystem as a clean, absolute path.
func parsePath(text string) (string, error) {
	const maxLength = 1024
	// Ceph's tools would expand a word such as $host, and so mount another directory.
	if text == "" || len(text) > maxLength || strings.Contains(text, "$") || strings.ContainsFunc(text, unicode.IsControl) || slices.Contains(strings.Split(text, "/"), "..") {
		return "", fmt.Errorf("%s must be a directory such as /volumes/app, of up to %d bytes, with no '..', '$' or control character", backends.Quote(text), maxLength)
	}
	return path.Clean("/" + text), nil
}

// Package lvm keeps each volume as a logical volume, thick or thin, in a volume
// group that the node already has.
//
// The group's metadata is the catalogue. Stowage's logical volumes are named
// stowage.KEY, and have these tags:
//
//	stowage.pool=NAME     all of them; no other logical volume is ever removed
//	stowage.draft         it is being made, or is a scratch volume, and is not listed
//	stowage.labels=TEXT   it is whole, and these are its labels, in base64
//
// lvm changes one logical volume's tags in one commit, so a volume appears
// at the instant that its labels take the place of stowage.draft.
package lvm

import (
	"stowage/backends"
	"stowage/backends/internal/nodestate"
)

// parseName takes the characters that lvm allows in a name.
var parseName = backends.Word("-_.+")

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:    "lvm",
		Summary: "A thick or thin logical volume in one of the node's volume groups",
		Reach:   backends.OwnNode,
		Block:   true, EnforcesSize: true, InlineByDefault: true,
		Options: backends.Options{
			{Name: "volumeGroup", Scope: backends.PoolScope, Locates: true, Required: true, Parse: parseName, Help: "The volume group, which must exist"},
			{Name: "thinPool", Scope: backends.PoolScope, Parse: parseName, Help: "A thin pool in that group, by its own name alone. Without one, volumes are thick"},
			backends.FSTypeOption,
			backends.BytesPerInodeOption,
			backends.ModeOption,
		},
		New: func(c backends.Config) (backends.Backend, error) {
			return &backend{pool: c.Pool, group: c.Settings["volumeGroup"], thinPool: c.Settings["thinPool"], states: nodestate.New(c, "", "")}, nil
		},
	}
}

type backend struct {
	pool, group, thinPool string

	// states has only attachments. Opening a volume leaves nothing to undo.
	states nodestate.Store
}

var (
	_ backends.LabelUpdater   = (*backend)(nil)
	_ backends.Identifier     = (*backend)(nil)
	_ backends.Grower         = (*backend)(nil)
	_ backends.Cloner         = (*backend)(nil)
	_ backends.Attacher       = (*backend)(nil)
	_ backends.PreProvisioned = (*backend)(nil)
	_ backends.UsageReporter  = (*backend)(nil)
	_ backends.InodeReporter  = (*backend)(nil)
	_ backends.Cleaner        = (*backend)(nil)
	_ backends.NodeChecker    = (*backend)(nil)
	_ backends.VolumeChecker  = (*backend)(nil)
)

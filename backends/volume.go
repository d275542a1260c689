package backends

import "cmp"

// Spec asks for a volume.
type Spec struct {
	Key  string
	Size int64

	// Labels are the new volume's. An empty FSType or Mode means the default
	// for a new volume, and accepts whatever an existing one has.
	Labels Labels

	// Options has those of the backend's class options that were given.
	Options Values

	// ManyNodes asks for a volume that several nodes can use at once.
	ManyNodes bool

	// Node is the one that was selected for the claim, if one was, and Zone is that node's, if it has one.
	Node, Zone string

	// ClaimLabels are for storage that can show them, or place volumes by them.
	ClaimLabels map[string]string

	// ClaimAnnotations are those by which a claim speaks to its storage, as Portworx has some.
	ClaimAnnotations map[string]string

	// Snapshot marks a clone that will only ever be cloned in turn.
	Snapshot bool
}

// Filesystem returns the filesystem of a new device, or RawBlock, and a size for it in whole
// units, rounded up to the least that the filesystem needs.
func (s Spec) Filesystem(unit int64) (fsType string, size int64, err error) {
	const (
		minExt4Size = 2 * MiB   // the least that has a journal
		minXFSSize  = 300 * MiB // the least that mkfs.xfs accepts
	)
	fsType, size = cmp.Or(s.Labels.FSType, FSTypeOption.Default), max(s.Size, minExt4Size)
	if fsType == "xfs" {
		size = max(size, minXFSSize)
	}
	if fsType == "xfs" && s.Labels.BytesPerInode != 0 {
		err = ErrInvalid.Errorf("xfs makes inodes as it needs them; remove bytesPerInode, or use ext4")
	}
	return fsType, RoundUp(size, unit), err
}

// Volume is a volume that exists.
type Volume struct {
	Key    string
	Size   int64
	Labels Labels

	// Existing is the storage's own name for a borrowed volume.
	Existing string

	// OneNode is set where the backend reaches many nodes, but this volume does not.
	OneNode bool

	// Unlimited is set where the backend enforces sizes, but not this volume's.
	Unlimited bool

	// Zone and Region, where set, are the only ones whose nodes can reach it.
	Zone, Region string

	// GID, unless zero, is a group that pods need in order to use the volume.
	GID int
}

// Labels is what the engine remembers of a volume. Stored volumes hold these
// JSON names, so they never change.
type Labels struct {
	Name   string `json:"name"`
	FSType string `json:"fsType,omitempty"` // or RawBlock

	// FSID is the UUID of a filesystem that the engine made. It proves that a
	// device is this volume's.
	FSID string `json:"fsID,omitempty"`

	// BytesPerInode, unless zero, is for mkfs.ext4.
	BytesPerInode int64 `json:"bytesPerInode,omitempty"`

	// Mode is the first mode of the volume's top directory, in octal.
	Mode string `json:"mode,omitempty"`

	// Owner is the namespace that may mount the volume by a plain name.
	Owner string `json:"owner,omitempty"`

	// Claim is the NAMESPACE/NAME of the claim that has the volume, or last had it.
	Claim string `json:"claim,omitempty"`

	// SinglePod is set if that claim is ReadWriteOncePod.
	SinglePod bool `json:"singlePod,omitempty"`

	// Origin is the name of what the volume is a copy of, and Copied the Unix time of that.
	Origin string `json:"origin,omitempty"`
	Copied int64  `json:"copied,omitempty"`

	// Lineage is random, and passes to copies. It tells a volume that can be rolled back from an earlier one with its name.
	Lineage string `json:"lineage,omitempty"`

	Setup InitState `json:"setup,omitempty"`

	// Unfinished is the ID of the call that is filling the volume, or reading it as
	// a temporary copy. No other call lists or uses it.
	Unfinished string `json:"unfinished,omitempty"`

	// Mounted is set once the volume may hold somebody's data.
	Mounted bool `json:"mounted,omitempty"`

	// Growing is set while the filesystem may be smaller than its device.
	Growing bool `json:"growing,omitempty"`

	// Resizing is set while resize2fs may have been cut short. It identifies
	// the filesystem's last mount before that, so that a stale one is ignored.
	Resizing int64 `json:"resizing,omitempty"`

	// GrowthLimit is the size at which the filesystem has had to stop growing.
	GrowthLimit int64 `json:"growthLimit,omitempty"`

	// Requested is a size that Kubernetes believes the volume to have, though
	// the growth failed. Each mount tries for it again.
	Requested int64 `json:"requested,omitempty"`
}

// RawBlock is the FSType of a raw block volume, which has no filesystem. Create must
// not format one, and it must read as zeros. The mode has no label of its own because
// an older Stowage would drop that, whereas it keeps an FSType, and refuses to mount this one.
const RawBlock = "block"

// IsBlock reports whether the volume is a raw block volume.
func (l Labels) IsBlock() bool { return l.FSType == RawBlock }

// CheckVolumeMode returns ErrConflict unless the volume has the mode that is asked for.
func (l Labels) CheckVolumeMode(wantsBlock bool) error {
	switch {
	case l.IsBlock() && !wantsBlock:
		return ErrConflict.Errorf("%q is a raw block volume, and is never formatted; ask for the volumeMode Block", l.Name)
	case !l.IsBlock() && wantsBlock:
		return ErrConflict.Errorf("%q holds a filesystem, and is not a raw block volume; ask for the volumeMode Filesystem", l.Name)
	}
	return nil
}

// InitState is how far a new volume is from its first use.
type InitState string

// A volume passes through these in order, and goes back only with a rollback. Create returns it Blank or Formatted.
// A raw block volume is Ready from the start, or Blank until its first mount.
const (
	Blank      InitState = "blank"      // a device that we have never written to
	Formatting InitState = "formatting" // our mkfs has begun, and may have been cut short
	Formatted  InitState = "formatted"  // its top directory has yet to be prepared
	Ready      InitState = ""
)

// Satisfies returns ErrConflict unless the volume is all that s asks for.
func (v Volume) Satisfies(s Spec) error {
	has, want := v.Labels, s.Labels
	if has.Unfinished != want.Unfinished {
		return ErrConflict.Errorf("another node has just made volume %q; use another name", has.Name)
	}
	if err := has.CheckVolumeMode(want.IsBlock()); err != nil {
		return err
	}
	if v.Size < s.Size {
		return ErrConflict.Errorf("volume %q exists with size %s, less than the %s asked for; grow it with expandvolume, or use another name",
			has.Name, FormatSize(v.Size), FormatSize(s.Size))
	}
	if s.ManyNodes && v.OneNode {
		return ErrConflict.Errorf("volume %q exists, and serves one node at a time; use another name", has.Name)
	}
	for _, field := range []struct{ name, has, want string }{
		{"fsType", has.FSType, want.FSType},
		{"mode", has.Mode, want.Mode},
		{"namespace", has.Owner, want.Owner},
		{"claim", has.Claim, want.Claim},
		{"source", has.Origin, want.Origin},
	} {
		if field.want != "" && field.want != field.has {
			return ErrConflict.Errorf("volume %q exists with %s %q, not %q; ask for what it has, or use another name",
				has.Name, field.name, field.has, field.want)
		}
	}
	return nil
}

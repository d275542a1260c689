package backends

import "cmp"

// Spec describes a volume that is to be created.
type Spec struct {
	Key  string
	Size int64

	// Labels are the labels to store with the volume. An empty FSType or Mode means the default for a new volume, and
	// matches whatever an existing one has.
	Labels Labels

	// Options holds the backend's class options that the request gave.
	Options Values

	// ManyNodes asks for a volume that several nodes can use at once.
	ManyNodes bool

	// Node is the node that the scheduler selected for the claim, and Zone is that node's zone. Either may be empty.
	Node, Zone string

	// ClaimLabels are the claim's Kubernetes labels, for storage that can display them or place volumes by them.
	ClaimLabels map[string]string

	// ClaimAnnotations are the claim's annotations that are meant for its storage, such as those of Portworx.
	ClaimAnnotations map[string]string

	// Snapshot marks a clone that is never opened, and is only used as the source of other clones.
	Snapshot bool
}

// Filesystem returns the filesystem type for a new device, or RawBlock, and the device's size. That is s.Size, raised
// to the filesystem's minimum and rounded up to a multiple of unit.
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

	// Existing is the storage's own name for a pre-provisioned volume, and is empty for any other.
	Existing string

	// OneNode is set if this volume serves one node at a time, though the backend's scope is ManyNodes.
	OneNode bool

	// Unlimited is set if this volume's size is not enforced, though the backend enforces sizes in general.
	Unlimited bool

	// Zone and Region, if set, restrict the volume to the nodes in them.
	Zone, Region string

	// GID, unless zero, is a group that pods need in order to use the volume.
	GID int
}

// Labels is the metadata that the engine stores with a volume. It has nothing to do with Kubernetes labels. Stored
// volumes hold these JSON names, so they must never change.
type Labels struct {
	Name   string `json:"name"`
	FSType string `json:"fsType,omitempty"` // or RawBlock

	// FSID is the UUID of a filesystem that the engine made. It proves that a
	// device is this volume's.
	FSID string `json:"fsID,omitempty"`

	// BytesPerInode, unless zero, is for mkfs.ext4.
	BytesPerInode int64 `json:"bytesPerInode,omitempty"`

	// Mode is the initial mode of the volume's root directory, in octal.
	Mode string `json:"mode,omitempty"`

	// Owner is the namespace that may mount the volume by a plain name.
	Owner string `json:"owner,omitempty"`

	// Claim is the NAMESPACE/NAME of the claim that has the volume, or last had it.
	Claim string `json:"claim,omitempty"`

	// SinglePod is set if that claim is ReadWriteOncePod.
	SinglePod bool `json:"singlePod,omitempty"`

	// Origin is the full name of the volume or snapshot that this one was copied from, and Copied is the Unix time of
	// the copy.
	Origin string `json:"origin,omitempty"`
	Copied int64  `json:"copied,omitempty"`

	// Lineage is a random ID that copies inherit. By it a rollback tells a snapshot of this volume from one of an
	// earlier volume with the same name.
	Lineage string `json:"lineage,omitempty"`

	// Setup is how far the volume's initialisation has got.
	Setup InitState `json:"setup,omitempty"`

	// Unfinished is the ID of the job that is filling the volume, or is reading it as a temporary copy. While it is
	// set, no other call lists or uses the volume.
	Unfinished string `json:"unfinished,omitempty"`

	// Mounted means "ever used": it is set once the volume may hold user data, and stays set after an unmount.
	Mounted bool `json:"mounted,omitempty"`

	// Growing is set while the filesystem may be smaller than its device.
	Growing bool `json:"growing,omitempty"`

	// Resizing is set while an offline resize2fs runs, and stays set if that is interrupted. It holds the filesystem's
	// last mount stamp, so that it can be ignored if the filesystem has been mounted since.
	Resizing int64 `json:"resizing,omitempty"`

	// GrowthLimit, unless zero, is the size beyond which the filesystem could not safely be grown.
	GrowthLimit int64 `json:"growthLimit,omitempty"`

	// Requested, unless zero, is a size that Kubernetes believes the volume to have, although the growth failed. Each
	// mount tries that growth again.
	Requested int64 `json:"requested,omitempty"`
}

// RawBlock is the FSType of a raw block volume, which has no filesystem. Create must not format such a volume, and it
// must read as zeros. The volume mode is stored in FSType because an older Stowage would drop a new label, whereas it
// keeps an unknown FSType and refuses to mount it.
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

// InitState is how far a new volume's initialisation has got.
type InitState string

// A volume passes through these states in order, and only a rollback takes it back. Create returns it Blank or
// Formatted. A raw block volume is either Ready from the start, or Blank until its first mount.
const (
	Blank      InitState = "blank"      // a device that we have never written to
	Formatting InitState = "formatting" // our mkfs has begun, and may have been interrupted
	Formatted  InitState = "formatted"  // its root directory has yet to be initialised
	Ready      InitState = ""
)

// Satisfies returns ErrConflict unless this existing volume meets everything that s asks for.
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

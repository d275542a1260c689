package lvm

import (
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// namePrefix also keeps a key from the names that lvm reserves, such as those that start with "snapshot".
	namePrefix = "stowage."

	// scratchSuffix names the one other logical volume that a call on a key may need for a while.
	scratchSuffix = ".tmp"

	poolTag   = "stowage.pool="
	draftTag  = "stowage.draft"
	labelsTag = "stowage.labels="

	// idTag is on the group, and is followed by POOL=IDENTITY.
	idTag = "stowage.id."
)

// group is the volume group's metadata, as of one report.
type group struct {
	name                   string
	size, free, extentSize int64
	tags                   []string
	volumes                []logicalVolume

	// isPartial is set if one of its physical volumes is missing.
	isPartial bool
}

// logicalVolume is any of a group's, whoever made it.
type logicalVolume struct {
	name string
	size int64
	tags []string

	// thinPool is set for a thin volume, and origin for a snapshot.
	thinPool, origin string

	// isPool is set for a thin, cache or VDO pool, which has no device of its own to use.
	isPool bool
}

// readGroup asks only for what the metadata says, so lvm need not question each device.
// fullreport has the group's own row even when it has no logical volumes.
func (b *backend) readGroup(ctx context.Context) (*group, error) {
	rows, err := b.report(ctx, "fullreport",
		"--configreport", "vg", "--options", "vg_attr,vg_size,vg_free,vg_extent_size,vg_tags",
		"--configreport", "lv", "--options", "lv_name,lv_size,lv_tags,pool_lv,origin,lv_layout",
		"--configreport", "pv", "--options", "pv_name",
		"--configreport", "seg", "--options", "seg_start",
		"--configreport", "pvseg", "--options", "pvseg_start", b.group)
	if err != nil {
		return nil, err
	}
	// The places in vg_attr: see vgs(8).
	const exported, partial, shared = 2, 3, 5
	if len(rows["vg"]) != 1 || len(rows["vg"][0]["vg_attr"]) <= shared || rows["vg"][0].bytes("vg_extent_size") <= 0 {
		return nil, backends.ErrUnavailable.Errorf("lvm does not report volume group %q; see that `vgs %[1]s` works", b.group)
	}
	vg := rows["vg"][0]
	attributes := vg["vg_attr"]
	if attributes[exported] != '-' {
		return nil, backends.ErrUnavailable.Errorf("volume group %q is exported; bring it back with `vgimport %[1]s`", b.group)
	}
	if attributes[shared] != '-' {
		return nil, backends.ErrUnavailable.Errorf("volume group %q is shared with other machines, and a pool must be one node's; use another group", b.group)
	}
	g := &group{
		name: b.group, size: vg.bytes("vg_size"), free: vg.bytes("vg_free"), extentSize: vg.bytes("vg_extent_size"),
		tags: vg.list("vg_tags"), isPartial: attributes[partial] != '-',
	}
	for _, r := range rows["lv"] {
		layout := r.list("lv_layout")
		lv := logicalVolume{name: r["lv_name"], size: r.bytes("lv_size"), tags: r.list("lv_tags"), origin: r["origin"], isPool: slices.Contains(layout, "pool")}
		if slices.Contains(layout, "thin") {
			lv.thinPool = r["pool_lv"]
		}
		g.volumes = append(g.volumes, lv)
	}
	return g, nil
}

// find returns nil if the group has no logical volume with this name.
func (g *group) find(name string) *logicalVolume {
	for i := range g.volumes {
		if g.volumes[i].name == name {
			return &g.volumes[i]
		}
	}
	return nil
}

// checkWhole comes before a change, which lvm would refuse, and before anything is called absent.
func (g *group) checkWhole() error {
	if g.isPartial {
		return backends.ErrUnavailable.Errorf("volume group %q is missing a physical volume, which `pvs` shows as [unknown]; attach that disk or, if it is gone for good, run `vgreduce --removemissing %[1]s`", g.name)
	}
	return nil
}

// tagValue returns the rest of the first tag that starts with prefix, or nothing.
func tagValue(tags []string, prefix string) string {
	for _, tag := range tags {
		if value, found := strings.CutPrefix(tag, prefix); found {
			return value
		}
	}
	return ""
}

// path is how lvm's commands name a logical volume.
func (b *backend) path(name string) string { return b.group + "/" + name }

func nameOf(v backends.Volume) string {
	if v.Existing != "" {
		return v.Existing
	}
	return namePrefix + v.Key
}

// keyOf returns the key that one of the pool's logical volumes belongs to, and nothing for anybody else's.
func (b *backend) keyOf(lv *logicalVolume) string {
	key, isNamed := strings.CutPrefix(strings.TrimSuffix(lv.name, scratchSuffix), namePrefix)
	if !isNamed || !backends.IsKey(key) || !slices.Contains(lv.tags, poolTag+b.pool) {
		return ""
	}
	return key
}

func (b *backend) isDraft(lv *logicalVolume) bool {
	return b.keyOf(lv) != "" && slices.Contains(lv.tags, draftTag) && tagValue(lv.tags, labelsTag) == ""
}

// own returns the key's logical volume, if that is whole and is the pool's.
func (b *backend) own(g *group, key string) (*logicalVolume, error) {
	lv := g.find(namePrefix + key)
	switch {
	case lv == nil || b.isDraft(lv):
		if err := g.checkWhole(); err != nil {
			return nil, err
		}
		return nil, backends.ErrNotFound.Errorf("volume group %q has no volume %s", b.group, key)
	case b.keyOf(lv) == "":
		return nil, backends.ErrConflict.Errorf("the logical volume %s lacks the tag %s, so it is left alone; rename or remove it", b.path(lv.name), poolTag+b.pool)
	}
	return lv, nil
}

func encodeTag(labelsText string) string {
	return labelsTag + base64.StdEncoding.EncodeToString([]byte(labelsText))
}

func (b *backend) labelsPlace(lv *logicalVolume) string {
	return "the tag stowage.labels of " + b.path(lv.name)
}

func (b *backend) labelsText(lv *logicalVolume) (string, error) {
	text, err := base64.StdEncoding.DecodeString(tagValue(lv.tags, labelsTag))
	if err != nil || len(text) == 0 {
		return "", fmt.Errorf("%s is missing or damaged; the files in /etc/lvm/archive have its earlier values", b.labelsPlace(lv))
	}
	return string(text), nil
}

func (b *backend) volume(g *group, key string) (backends.Volume, error) {
	lv, err := b.own(g, key)
	if err != nil {
		return backends.Volume{}, err
	}
	text, err := b.labelsText(lv)
	if err != nil {
		return backends.Volume{}, err
	}
	labels, err := host.DecodeLabels(b.labelsPlace(lv), text)
	return backends.Volume{Key: key, Size: lv.size, Labels: labels}, err
}

// PoolID keeps the identity as a tag of the group, so that a new group with the old one's name is not taken for it.
func (b *backend) PoolID(ctx context.Context, proposal string) (string, error) {
	g, err := b.readGroup(ctx)
	if err != nil {
		return "", err
	}
	prefix := idTag + b.pool + "="
	if id := tagValue(g.tags, prefix); id != "" || proposal == "" {
		return id, nil
	}
	// lvm selects under the group's lock, so the second of two proposals changes nothing.
	unclaimed := fmt.Sprintf(`vg_name="%s" && !(vg_tags={"%s"})`, b.group, poolTag+b.pool)
	if err := b.change(ctx, "vgchange", "--select", unclaimed, "--addtag", poolTag+b.pool, "--addtag", prefix+proposal, b.group); err != nil {
		return "", err
	}
	return b.PoolID(ctx, "")
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
)

// volume is the report of describe, and a row of ls.
type volume struct {
	Name         string           `json:"name"`
	Pool         string           `json:"pool"`
	Key          string           `json:"key"`
	Size         int64            `json:"size"`
	SizeEnforced bool             `json:"sizeEnforced"`
	Used         *int64           `json:"used,omitempty"`
	Inodes       *backends.Inodes `json:"inodes,omitempty"`
	FSType       string           `json:"fsType,omitempty"`
	VolumeMode   string           `json:"volumeMode,omitempty"`
	Owner        string           `json:"owner,omitempty"`
	Claim        string           `json:"claim,omitempty"`
	SinglePod    bool             `json:"singlePod,omitempty"`
	Source       string           `json:"source,omitempty"`
	Growing      bool             `json:"growing,omitempty"`
	GrowthLimit  int64            `json:"growthLimit,omitempty"`
	AttachedTo   string           `json:"attachedTo,omitempty"`
	Mounts       []mount          `json:"mounts"`
}

type mount struct {
	Dir      string `json:"dir"`
	ReadOnly bool   `json:"readOnly"`
}

func (inv invocation) volume(s engine.Status) volume {
	v := volume{
		Name: s.Labels.Name, Pool: inv.pool.Name, Key: s.Key, Size: s.Size, SizeEnforced: s.SizeEnforced,
		Used: s.Used, Inodes: s.Inodes, FSType: s.Labels.FSType, Owner: s.Labels.Owner, Claim: s.Labels.Claim, SinglePod: s.Labels.SinglePod,
		Source: s.Labels.Origin, Growing: s.Labels.Growing, GrowthLimit: s.Labels.GrowthLimit, AttachedTo: s.AttachedTo, Mounts: []mount{},
	}
	if s.Labels.IsBlock() {
		v.FSType, v.VolumeMode = "", flex.BlockMode
	}
	for _, m := range s.Mounts {
		v.Mounts = append(v.Mounts, mount(m))
	}
	return v
}

func (v volume) filesystem() string {
	if v.VolumeMode == flex.BlockMode {
		return "(block)"
	}
	return v.FSType
}

func (v volume) mountedAt() []string {
	var places []string
	for _, m := range v.Mounts {
		if m.ReadOnly {
			m.Dir += " (read-only)"
		}
		places = append(places, m.Dir)
	}
	return places
}

func (v volume) Print(w io.Writer) {
	size := backends.FormatSize(v.Size)
	if !v.SizeEnforced {
		size += " (not enforced)"
	}
	if v.GrowthLimit > 0 {
		size += " (its filesystem cannot safely grow past " + backends.FormatSize(v.GrowthLimit) + ")"
	} else if v.Growing && v.VolumeMode == "" {
		size += " (the filesystem grows to this at the next mount)"
	}
	first, others := "", v.mountedAt()
	if len(others) > 0 {
		first, others = others[0], others[1:]
	}
	for _, row := range [][2]string{
		{"Name", v.Name}, {"Pool", v.Pool}, {"Key", v.Key}, {"Size", size}, {"Used", commandline.SizeIfKnown(v.Used)}, {"Inodes", inodesIfKnown(v.Inodes)},
		{"Filesystem", v.filesystem()}, {"Owner", v.Owner}, {"Claim", v.Claim}, {"Copied from", v.Source}, {"Attached to", v.AttachedTo},
		{"Mounted at", first},
	} {
		commandline.Printf(w, "%s:\t%s\n", row[0], cmp.Or(row[1], "-"))
	}
	for _, place := range others {
		commandline.Printf(w, "\t%s\n", place)
	}
}

type volumes []volume

func (list volumes) Print(w io.Writer) {
	fmt.Fprintln(w, "NAME\tSIZE\tUSED\tFSTYPE\tOWNER\tCLAIM\tINODES\tMOUNTED AT")
	for _, v := range list {
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", v.Name, backends.FormatSize(v.Size), commandline.SizeIfKnown(v.Used),
			cmp.Or(v.filesystem(), "-"), cmp.Or(v.Owner, "-"), cmp.Or(v.Claim, "-"), inodesIfKnown(v.Inodes), cmp.Or(strings.Join(v.mountedAt(), ", "), "-"))
	}
}

func inodesIfKnown(inodes *backends.Inodes) string {
	if inodes == nil {
		return "-"
	}
	return fmt.Sprintf("%d/%d", inodes.Used, inodes.Total)
}

func list(ctx context.Context, inv invocation) (report, error) {
	statuses, err := inv.engine.List(ctx, !inv.quick)
	return rowsOf[volumes](statuses, err, inv.volume)
}

// rowsOf converts items to the rows of a report. If only some items could be read, it returns those rows together with
// err.
func rowsOf[Rows interface {
	~[]Row
	report
}, Item, Row any](items []Item, err error, row func(Item) Row) (report, error) {
	if len(items) == 0 && err != nil {
		return nil, err
	}
	rows := Rows{}
	for _, item := range items {
		rows = append(rows, row(item))
	}
	return rows, err
}

func describe(ctx context.Context, inv invocation) (report, error) {
	s, err := inv.engine.Describe(ctx, inv.args.First(), !inv.quick)
	if s.Key == "" {
		return nil, err
	}
	return inv.volume(s), err
}

// remove runs `stowage rm`. Unlike the verb delete, it fails if the volume is missing, because an operator has then
// probably mistyped the name.
func remove(ctx context.Context, inv invocation) (report, error) {
	name := inv.args.First()
	_, missing := inv.engine.Describe(ctx, name, false)
	// Delete even a missing volume, to finish any deletion that was interrupted.
	if err := inv.engine.Delete(ctx, name); err != nil {
		return nil, err
	}
	if errors.Is(missing, backends.ErrNotFound) {
		return nil, missing
	}
	return message{Status: flex.Success, Message: fmt.Sprintf("removed volume %q", name)}, nil
}

func grant(ctx context.Context, inv invocation) (report, error) {
	name, namespace := inv.args.Get(0), inv.args.Get(1)
	if err := inv.engine.Grant(ctx, name, namespace); err != nil {
		return nil, err
	}
	return message{Status: flex.Success, Message: fmt.Sprintf("volume %q now belongs to namespace %q", name, namespace)}, nil
}

func bind(ctx context.Context, inv invocation) (report, error) {
	name, claim := inv.args.Get(0), inv.args.Get(1)
	if err := inv.engine.Bind(ctx, name, claim, inv.singlePod); err != nil {
		return nil, err
	}
	return message{Status: flex.Success, Message: fmt.Sprintf("volume %q is that of claim %s", name, claim)}, nil
}

func takeOver(ctx context.Context, inv invocation) (report, error) {
	node, err := inv.engine.TakeOver(ctx, inv.args.First())
	if err != nil {
		return nil, err
	}
	if node == "" {
		return message{Status: flex.Success, Message: "no node holds the volume"}, nil
	}
	return message{Status: flex.Success, Message: fmt.Sprintf("node %s is cut off, and the volume is free; reboot that node before it runs pods again", node)}, nil
}

func shutDown(ctx context.Context, inv invocation) (report, error) {
	if err := inv.engine.ShutDown(ctx); err != nil {
		return nil, err
	}
	return message{Status: flex.Success, Message: "the pool's volumes are released"}, nil
}

type gcReport struct {
	Cleaned []string `json:"cleaned"`
}

func (c gcReport) Print(w io.Writer) {
	for _, key := range c.Cleaned {
		fmt.Fprintln(w, "released the leftovers of", key)
	}
	if len(c.Cleaned) == 0 {
		fmt.Fprintln(w, "nothing was released")
	}
}

func collectGarbage(ctx context.Context, inv invocation) (report, error) {
	cleaned, err := inv.engine.GC(ctx)
	return gcReport{append([]string{}, cleaned...)}, err
}

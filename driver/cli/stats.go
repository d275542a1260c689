package cli

import (
	"cmp"
	"context"
	"io"
	"strconv"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
)

// stats is the report on one mount.
type stats struct {
	Name       string           `json:"name"`
	VolumeMode string           `json:"volumeMode,omitempty"`
	ReadOnly   bool             `json:"readOnly"`
	Total      *int64           `json:"total,omitempty"`
	Used       *int64           `json:"used,omitempty"`
	Free       *int64           `json:"free,omitempty"`
	Inodes     *backends.Inodes `json:"inodes,omitempty"`
	Problem    string           `json:"problem,omitempty"`
}

func (s stats) Print(w io.Writer) {
	for _, row := range [][2]string{
		{"Name", s.Name}, {"Volume mode", cmp.Or(s.VolumeMode, flex.FilesystemMode)}, {"Read-only", strconv.FormatBool(s.ReadOnly)},
		{"Total", commandline.SizeIfKnown(s.Total)}, {"Used", commandline.SizeIfKnown(s.Used)}, {"Free", commandline.SizeIfKnown(s.Free)},
		{"Inodes", inodesIfKnown(s.Inodes)}, {"Problem", cmp.Or(s.Problem, "-")},
	} {
		commandline.Printf(w, "%s:\t%s\n", row[0], row[1])
	}
}

func showStats(ctx context.Context, inv invocation) (report, error) {
	s, err := inv.engine.Stats(ctx, inv.args.First())
	if err != nil {
		return nil, err
	}
	return stats{s.Name, volumeMode(s.Block), s.ReadOnly, s.Total, s.Used, s.Free, s.Inodes, s.Problem}, nil
}

// volumeMode returns the mode as reports show it. It is empty for a filesystem, so that the field is left out.
func volumeMode(isBlock bool) string {
	if isBlock {
		return flex.BlockMode
	}
	return ""
}

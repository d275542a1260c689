package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/backends/all"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
)

type build struct {
	Version  string   `json:"version"`
	Platform string   `json:"platform"`
	Backends []string `json:"backends"`
}

func (b build) Print(w io.Writer) {
	commandline.Printf(w, "stowage %s for %s, with the backends %s\n", b.Version, b.Platform, strings.Join(b.Backends, ", "))
}

func builtKinds() []backends.Kind {
	return slices.DeleteFunc(all.Kinds(), func(k backends.Kind) bool { return k.New == nil })
}

func showVersion(*cli.Context) (report, error) {
	b := build{Version: commandline.Version, Platform: runtime.GOOS + "/" + runtime.GOARCH}
	for _, kind := range builtKinds() {
		b.Backends = append(b.Backends, kind.Name)
	}
	return b, nil
}

type backend struct {
	Name         string               `json:"name"`
	Summary      string               `json:"summary"`
	Reach        backends.AccessScope `json:"reach"`
	SizeEnforced bool                 `json:"sizeEnforced"`
	Options      backends.Options     `json:"options"`
}

type backendList []backend

func (list backendList) Print(w io.Writer) {
	for _, b := range list {
		commandline.Printf(w, "%s: %s\n", b.Name, b.Summary)
		printOptions(w, b.Options)
	}
	fmt.Fprintln(w, "Every backend also takes:")
	printOptions(w, flex.CommonOptions())
	fmt.Fprintln(w, "Set by: pool is under settings in pool.yaml; class is a StorageClass, a PV or a shell; pod is those or an inline volume; in-tree is a StorageClass that was written for the in-tree plugin.")
}

func printOptions(w io.Writer, options backends.Options) {
	fmt.Fprintln(w, "  OPTION\tSET BY\tDEFAULT\tMEANING")
	for _, o := range options {
		commandline.Printf(w, "  %s\t%s\t%s\t%s\n", o.Name, o.Scope, o.DefaultText(), o.Help)
	}
	fmt.Fprintln(w)
}

func listBackends(*cli.Context) (report, error) {
	var list backendList
	for _, kind := range builtKinds() {
		list = append(list, backend{kind.Name, kind.Summary, kind.Reach, kind.EnforcesSize, kind.Options})
	}
	return list, nil
}

type poolReport struct {
	Name    string               `json:"name"`
	Backend string               `json:"backend"`
	Reach   backends.AccessScope `json:"reach"`
	Dir     string               `json:"dir"`
	File    string               `json:"file,omitempty"`
	Total   *int64               `json:"total,omitempty"`
	Free    *int64               `json:"free,omitempty"`

	// Largest is the size of the largest volume that provision would accept.
	Largest *int64 `json:"largest,omitempty"`

	// Device and Problem describe the disk of a node-local pool. See [engine.Disk].
	Device  string `json:"device,omitempty"`
	Problem string `json:"problem,omitempty"`

	// ThinData and ThinMetadata are the shares of a thin pool that are in use, from 0 to 1.
	ThinData     float64 `json:"thinData,omitempty"`
	ThinMetadata float64 `json:"thinMetadata,omitempty"`

	// Snapshots is set if the backend supports snapshots.
	Snapshots bool `json:"snapshots"`
}

func (r poolReport) Print(w io.Writer) {
	fmt.Fprintln(w, "POOL\tBACKEND\tTOTAL\tFREE\tDIRECTORY\tFILE")
	commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\n", r.Name, r.Backend, commandline.SizeIfKnown(r.Total), commandline.SizeIfKnown(r.Free), r.Dir, cmp.Or(r.File, "(built in)"))
	if r.Problem != "" {
		commandline.Printf(w, "Nothing is free, since %s.\n", r.Problem)
	}
}

func describePool(ctx context.Context, inv invocation) (report, error) {
	r := poolReport{Name: inv.pool.Name, Backend: inv.pool.Kind.Name, Reach: inv.pool.Kind.Reach, Dir: inv.pool.Dir(), File: inv.pool.File}
	backend, _ := inv.pool.Backend(nil) // it cannot fail, since engine.New succeeded
	_, r.Snapshots = backend.(backends.Cloner)
	space, disk, err := inv.engine.SpaceAndDisk(ctx)
	if err != nil {
		return nil, err
	}
	if space != nil {
		r.Total, r.Free, r.Largest = &space.Total, &space.Free, new(max(space.Free, space.Largest))
		r.Device, r.ThinData, r.ThinMetadata = space.Storage, space.ThinData, space.ThinMetadata
	}
	r.Device, r.Problem = cmp.Or(r.Device, disk.Device), disk.Problem
	return r, nil
}

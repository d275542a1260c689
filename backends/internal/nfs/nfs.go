// Package nfs stores each volume as a directory of an NFS export, which the
// kernel's client mounts. NFS gives a client no way to set a quota, so a
// volume's size is only recorded. The layout is that of [sharedfs].
package nfs

import (
	"context"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

const (
	name      = "nfs"
	mountTool = "mount.nfs"

	// ownOptions come after the pool's. The kubelet repeats a call that fails, so mount.nfs need not.
	ownOptions = "hard,retry=0,nosuid,nodev"
)

var (
	_ backends.NodeChecker = backend{}
	_ sharedfs.Remover     = filesystem{}
)

type backend struct{ sharedfs.Backend }

type filesystem struct{ server, path, options string }

func newBackend(c backends.Config) (backends.Backend, error) {
	fs := filesystem{server: c.Settings["server"], path: c.Settings["path"], options: c.Settings["mountOptions"]}
	if fs.path != "" {
		if err := checkFitForProvisioning(fs.options); err != nil {
			return nil, err
		}
	}
	traits := sharedfs.Traits{Backend: name, CachesNames: true, SlowToStart: true}
	return backend{sharedfs.New(c, nodestate.New(c, "", ""), fs, traits)}, nil
}

func (b backend) ExamineNode(context.Context) []backends.Finding {
	findings := append(host.NeedTools(backends.Fault, mountTool), host.NeedModule(backends.Fault, "nfs")...)
	return append(findings, b.ExamineClients()...)
}

func (f filesystem) place(path string) sharedfs.Place {
	source := f.server + ":" + path
	if strings.Contains(f.server, ":") {
		source = "[" + f.server + "]:" + path
	}
	return sharedfs.Place{Export: sharedfs.Export{Name: backends.Key(f.server, path), Title: "the NFS export " + source, Share: source}}
}

func (f filesystem) Home(string) (sharedfs.Place, error) {
	if f.path == "" {
		return sharedfs.Place{}, backends.ErrInvalid.Errorf("this pool has no setting path, so %w; add one to pool.yaml", sharedfs.ErrNoHome)
	}
	return f.place(f.path), nil
}

// Locate has the path itself mounted, since what is above it may not be exported to this node.
func (f filesystem) Locate(key, existing string) ([]sharedfs.Place, error) {
	path, err := parsePath(existing)
	if err != nil {
		return nil, backends.ErrInvalid.Errorf("existing: %w", err)
	}
	place := f.place(path)
	place.Key = key
	return []sharedfs.Place{place}, nil
}

func (f filesystem) Mount(ctx context.Context, c sharedfs.Client) error {
	options := strings.TrimPrefix(f.options+","+ownOptions, ",")
	_, err := host.Command{Name: mountTool, Args: []string{c.Share, c.MountPoint, "-n", "-o", options}}.Run(ctx)
	if err == nil {
		return nil
	}
	// Its exit status is the same for every cause.
	says := func(text string) bool { return strings.Contains(err.Error(), text) }
	isExisting := c.Key != ""
	switch {
	case says("No such file or directory") && isExisting:
		return backends.ErrNotFound.Errorf("%s does not exist, or is not exported to this node: %w", c.Title, err)
	case says("access denied"):
		return backends.ErrDenied.Errorf("the server refuses %s to this node (%w); check the path, and add the node to the server's exports", c.Share, err)
	case says("incorrect mount option"):
		return backends.ErrInvalid.Errorf("cannot mount %s (%w); correct the pool's mountOptions", c.Title, err)
	case says("rpc.statd is not running"):
		return backends.ErrUnavailable.Errorf("cannot mount %s: NFS version 3 needs rpc.statd for its locks; start rpc-statd.service on this node, or use version 4", c.Title)
	case host.ExitStatus(err) > 0 || ctx.Err() != nil:
		return backends.ErrUnavailable.Errorf("cannot mount %s (%w); check that the server is up, and exports that path to this node", c.Title, err)
	}
	return err
}

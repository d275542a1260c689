// Package smb stores each volume as a directory of an SMB share, through the kernel's client.
//
// Each open volume has a client of its own, with the pool's mount options. The pool's own files
// are reached through a private client, with other options. So every call signs in afresh,
// and a wrong password is refused though the volume is mounted already.
package smb

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

const name = "smb"

type backend struct {
	sharedfs.Backend

	// checker looks at existing storage through a private client, even if pods have one.
	checker sharedfs.Backend
}

var (
	_ backends.LabelUpdater   = backend{}
	_ backends.Identifier     = backend{}
	_ backends.Grower         = backend{}
	_ backends.Cleaner        = backend{}
	_ backends.PreProvisioned = backend{}
	_ backends.NodeChecker    = backend{}

	_ sharedfs.DataLocator = share{}
	_ sharedfs.Retrier     = share{}
)

func newBackend(c backends.Config) (_ backends.Backend, err error) {
	if c.Settings["share"] == "" && c.Settings["path"] != "" {
		return nil, backends.ErrInvalid.Errorf("the setting path needs the setting share; add that to pool.yaml")
	}
	if c.Secrets, err = packSecret(c.Secrets); err != nil {
		return nil, err
	}
	s := share{Config: c, states: nodestate.New(c, keptSecret, "")}
	checking := s
	checking.onlyChecks = true
	traits := sharedfs.Traits{Backend: name, NoSymlinks: true, RenameUnlinks: true}
	return backend{sharedfs.New(c, s.states, s, traits), sharedfs.New(c, s.states, checking, traits)}, nil
}

func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	return b.checker.Borrow(ctx, key, existing)
}

// Delete adds a cause that the server does not tell from a lack of rights.
func (b backend) Delete(ctx context.Context, key string) error {
	err := b.Backend.Delete(ctx, key)
	if _, isRename := errors.AsType[*os.LinkError](err); isRename && errors.Is(err, unix.EACCES) {
		return fmt.Errorf("%w; the server also refuses while any of its clients has one of the volume's files open", err)
	}
	return err
}

func (b backend) ExamineNode(context.Context) []backends.Finding {
	return append(host.NeedModule(backends.Fault, "cifs"), b.ExamineClients()...)
}

// share is the sharedfs.Filesystem. In its exports, Share is the whole path that follows the server's name.
type share struct {
	backends.Config
	states     nodestate.Store
	onlyChecks bool
}

const (
	// privateName is that of no volume's client, so an export that has it is always mounted afresh.
	privateName = "private"

	// existingStorage, as an export's Subdir, marks one that Stowage did not make.
	existingStorage = "existing"
)

func (s share) unc(sharePath string) string { return "//" + s.Settings["server"] + "/" + sharePath }

// place mounts the directory itself, since the user may have no right to those above it.
func (s share) place(sharePath, key string) sharedfs.Place {
	return sharedfs.Place{Export: sharedfs.Export{Name: privateName, Title: "the SMB share " + s.unc(sharePath), Share: sharePath, Key: key}}
}

// forPods names a volume's client. The password has no part in the name, which is in the mount table.
func (s share) forPods(p sharedfs.Place, key string) (sharedfs.Place, error) {
	who, err := s.account(p.Key)
	p.Name = backends.Key(s.unc(p.Share)+"\x00"+who.String(), key)
	return p, err
}

func (s share) Home(key string) (sharedfs.Place, error) {
	if s.Settings["share"] == "" {
		return sharedfs.Place{}, backends.ErrInvalid.Errorf("this pool has no setting share, so %w; add one to pool.yaml", sharedfs.ErrNoHome)
	}
	return s.place(path.Join(s.Settings["share"], s.Settings["path"]), key), nil
}

// LocateData gives each volume a client of its own. One that outlived a volume could go on
// showing its directory, which has become stale, for a new volume with the same name.
func (s share) LocateData(_ sharedfs.Store, key string) (sharedfs.Place, error) {
	p, err := s.Home(key)
	if err != nil {
		return p, err
	}
	p.Dir = catalog.New(name, s.Pool, nil).Path(key, sharedfs.DataDir)
	return s.forPods(p, key)
}

// Locate takes SHARE or SHARE/DIRECTORY.
func (s share) Locate(key, existing string) ([]sharedfs.Place, error) {
	sharePath, err := parsePath(existing)
	if err != nil || sharePath == "" || strings.HasPrefix(withSlashes(existing), "//") {
		return nil, backends.ErrInvalid.Errorf("existing must be SHARE or SHARE/DIRECTORY on the pool's server, not %s", backends.Quote(existing))
	}
	// With no key, it never signs in with the Secret that another PV's mount has left.
	p := s.place(sharePath, "")
	p.Subdir = existingStorage
	if !s.onlyChecks {
		p, err = s.forPods(p, key)
	}
	return []sharedfs.Place{p}, err
}

// IsTransient is true of what a server says of a file that another client has open, or that will be deleted once it is closed.
func (share) IsTransient(err error) bool {
	return isOneOf(err, unix.EACCES, unix.EBUSY, unix.ENOENT, unix.ENOTEMPTY)
}

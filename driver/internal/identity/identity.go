// Package identity tells an installed pool's own disk from an absent, empty or
// foreign one. The identity is a random ID, kept in two halves:
//
//	PLUGINS/stowage~NAME/.identity.json   with where the data is meant to be
//	ROOT/NAME/identity.json               with the data
//
// The first starts with a dot so that the kubelet takes no notice when it is
// written. A pool that is not installed has neither, and is not checked.
package identity

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// Installed is the half in the plugin directory.
type Installed struct {
	host.Versioned
	ID      string `json:"id"`
	Name    string `json:"name"`
	Backend string `json:"backend"`
	Root    string `json:"root"`

	// Location has the settings that say where the data is.
	Location backends.Values `json:"location,omitempty"`

	// StorageID is what a [backends.Identifier] has, once this node has seen it.
	StorageID string `json:"storageID,omitempty"`
}

// Data is the half on the pool's disk. Its ID is empty if it is missing.
type Data struct {
	host.Versioned
	ID   string `json:"id"`
	Name string `json:"name"`
}

// Of describes a pool, with no ID yet.
func Of(p pool.Pool) Installed {
	i := Installed{Name: p.Name, Backend: p.Kind.Name, Root: p.Root, Location: backends.Values{}}
	for _, option := range p.Kind.Options {
		if option.Locates {
			i.Location[option.Name] = p.Settings[option.Name]
		}
	}
	return i
}

// Read returns the installed half in a driver's directory. Its ID is empty if it is missing.
func Read(driverDir string) (i Installed, err error) {
	return i, explain(host.ReadDocument(filepath.Join(driverDir, pool.IdentityFile), &i))
}

// Write stores the installed half.
func (i Installed) Write(driverDir string) error {
	if err := host.WriteDocument(filepath.Join(driverDir, pool.IdentityFile), &i); err != nil {
		return err
	}
	return host.Sync(driverDir)
}

func explain(err error) error {
	if host.IgnoreMissing(err) == nil || errors.As(err, new(backends.Failure)) {
		return host.IgnoreMissing(err)
	}
	if host.IsUnreadable(err) {
		return backends.ErrUnavailable.Errorf("the pool's identity cannot be read: %w; check that the right disk is mounted, and then run `stowage install --new-storage`", err)
	}
	return backends.ErrUnavailable.Errorf("the pool's identity cannot be read: %w; check its disk", err)
}

func volumesDir(p pool.Pool) string { return filepath.Join(p.Dir(), "volumes") }

// dataFile stays with the volumes even where they have a disk to themselves.
func dataFile(p pool.Pool) string {
	if mounted, _ := host.IsMountPoint(volumesDir(p)); mounted {
		return filepath.Join(volumesDir(p), "identity.json")
	}
	return filepath.Join(p.Dir(), "identity.json")
}

// ReadData returns the data's half. It refuses one that is of a pool with
// another name, since a volume's key depends on that.
func ReadData(p pool.Pool) (d Data, err error) {
	if err := explain(host.ReadDocument(dataFile(p), &d)); err != nil {
		return Data{}, err
	}
	if d.ID != "" && d.Name != p.Name {
		return Data{}, Renamed(p, d.Name)
	}
	return d, nil
}

// Renamed is the refusal of a pool that once had another name.
func Renamed(p pool.Pool, was string) error {
	return backends.ErrUnavailable.Errorf("pool %q was made as %s, and its volumes cannot be found under another name; give it and its directory the old name back", p.Name, backends.Quote(was))
}

// Establish returns the ID that the pool's disk has, and gives it one if it has none that can be read.
func Establish(ctx context.Context, p pool.Pool) (string, error) {
	if d, _ := ReadData(p); d.ID != "" {
		return d.ID, nil
	}
	if err := host.MakeDir(p.Dir()); err != nil {
		return "", err
	}
	lock, err := host.LockDir(ctx, p.Dir())
	if err != nil {
		return "", err
	}
	defer lock.Close()
	d, err := ReadData(p)
	if d.ID != "" || err != nil && !host.IsUnreadable(err) {
		return d.ID, err
	}
	d = Data{ID: rand.Text(), Name: p.Name}
	if err := host.WriteDocument(dataFile(p), &d); err != nil {
		return "", err
	}
	return d.ID, cmp.Or(host.Sync(filepath.Dir(dataFile(p))), host.Sync(p.Root))
}

// Relocation says how a pool's backend or settings lead to other storage than
// this identity's, or is empty. A list of servers is the same while one of them stays.
func (i Installed) Relocation(p pool.Pool) string {
	if p.Kind.Name != i.Backend {
		return fmt.Sprintf("its backend was %s, and is now %s", i.Backend, p.Kind.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(i.Location)) {
		was, now := i.Location[name], p.Settings[name]
		isKept := func(item string) bool { return slices.Contains(strings.Split(now, ","), item) }
		if was != "" && !slices.ContainsFunc(strings.Split(was, ","), isKept) {
			return fmt.Sprintf("its setting %s was %s, and is now %s", name, backends.Quote(was), backends.Quote(now))
		}
	}
	return ""
}

// CheckDisk fails unless the data's half is this identity's.
func (i Installed) CheckDisk(p pool.Pool, d Data) error {
	const accept = "if its volumes are gone for good, run `stowage --pool %[1]s install --new-storage`"
	switch {
	case d.ID == i.ID:
		return nil
	case p.Root != i.Root:
		return backends.ErrUnavailable.Errorf("pool %[1]q has its data below %[2]s, and its root is now %[3]s, where that is not; change the root back, or move the data there", p.Name, i.Root, p.Root)
	case d.ID == "":
		return backends.ErrUnavailable.Errorf("the data of pool %[1]q is not in %[2]s; mount %[3]s, or, "+accept, p.Name, p.Dir(), diskOf(p))
	}
	return backends.ErrUnavailable.Errorf("%[2]s holds the data of another pool %[1]q, as when disks have been swapped; mount the right one as %[3]s, or, "+accept, p.Name, p.Dir(), diskOf(p))
}

// State is what Check found.
type State struct {
	// DriverDir is where the pool is installed, if it is.
	DriverDir string

	// Installed has no ID for a pool that was installed before there were identities.
	Installed
}

// Check returns ErrUnavailable unless the pool's directory is the one that it was installed with. It writes nothing.
func Check(p pool.Pool) (s State, err error) {
	data, err := ReadData(p)
	if err != nil {
		return s, err
	}
	if dir, _ := filepath.Abs(filepath.Dir(p.File)); p.File != "" && strings.HasPrefix(filepath.Base(dir), pool.Vendor+"~") {
		s.DriverDir = dir
		if s.Installed, err = Read(dir); err != nil {
			return s, err
		}
	} else if s = search(p, data); s.DriverDir == "" {
		return s, nil
	}
	switch change := s.Relocation(p); {
	case s.ID == "" && data.ID == "":
		return s, CheckMounted(p, true)
	case s.ID == "":
		return s, nil
	case s.Name != p.Name:
		return s, Renamed(p, s.Name)
	case change != "":
		return s, backends.ErrUnavailable.Errorf("pool %q has been pointed at other storage: %s; change that back or, if the data has moved, run `stowage --pool %[1]s install`, which looks for it", p.Name, change)
	}
	return s, s.CheckDisk(p, data)
}

// search finds the installation of a pool that was given as a file, or is the built-in one.
func search(p pool.Pool, data Data) State {
	// To find the plugin directory is slow, so a pool that has long been used without an identity is spared it.
	if p.PluginDir == nil || data.ID == "" && host.CheckDir(filepath.Join(p.Dir(), "records")) == nil {
		return State{}
	}
	pluginDir, err := p.PluginDir()
	if err != nil {
		return State{}
	}
	s := State{DriverDir: pool.DriverDir(pool.InstalledIn(pluginDir, p.Name), p.Name)}
	if s.Installed, err = Read(s.DriverDir); err != nil || s.ID == "" || s.Root != p.Root {
		return State{}
	}
	return s
}

// IsInUse reports whether a pool's directory shows that it is the real one, and
// not one that an older driver made for its log while the disk was absent.
func IsInUse(p pool.Pool) bool {
	if p.Kind.Reach != backends.OwnNode {
		return !errors.Is(host.CheckDir(filepath.Join(p.Dir(), "records")), fs.ErrNotExist)
	}
	entries, _ := host.ReadDir(volumesDir(p))
	return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return backends.IsKey(e.Name()) })
}

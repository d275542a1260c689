// Package identity distinguishes an installed pool's own disk from an absent, empty or foreign one. The identity is a
// random ID, stored in two places that must agree:
//
//	PLUGINS/stowage~NAME/.identity.json   with the driver; it also records where the data should be
//	ROOT/NAME/identity.json               with the data
//
// The first name starts with a dot so that the kubelet's plugin watcher ignores it. A pool that is not installed has
// neither file, and is not checked.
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

// Installed is the identity file in the plugin directory.
type Installed struct {
	host.Versioned
	ID      string `json:"id"`
	Name    string `json:"name"`
	Backend string `json:"backend"`
	Root    string `json:"root"`

	// Location holds the settings that say where the data is.
	Location backends.Values `json:"location,omitempty"`

	// StorageID is the ID that a [backends.Identifier] reported, once this node has seen it.
	StorageID string `json:"storageID,omitempty"`
}

// Data is the identity file on the pool's disk. Its ID is empty if the file is missing.
type Data struct {
	host.Versioned
	ID   string `json:"id"`
	Name string `json:"name"`
}

// Of returns the Installed identity for a pool's current settings, without an ID.
func Of(p pool.Pool) Installed {
	i := Installed{Name: p.Name, Backend: p.Kind.Name, Root: p.Root, Location: backends.Values{}}
	for _, option := range p.Kind.Options {
		if option.Locates {
			i.Location[option.Name] = p.Settings[option.Name]
		}
	}
	return i
}

// Read returns the identity in a driver's directory. Its ID is empty if the file is missing.
func Read(driverDir string) (i Installed, err error) {
	return i, readError(host.ReadDocument(filepath.Join(driverDir, pool.IdentityFile), &i))
}

// Write stores the identity in a driver's directory.
func (i Installed) Write(driverDir string) error {
	if err := host.WriteDocument(filepath.Join(driverDir, pool.IdentityFile), &i); err != nil {
		return err
	}
	return host.Sync(driverDir)
}

// readError turns an error from reading an identity file into one with a remedy. A missing file is not an error.
func readError(err error) error {
	if host.IgnoreMissing(err) == nil || errors.As(err, new(backends.Failure)) {
		return host.IgnoreMissing(err)
	}
	if host.IsUnreadable(err) {
		return backends.ErrUnavailable.Errorf("the pool's identity cannot be read: %w; check that the right disk is mounted, and then run `stowage install --new-storage`", err)
	}
	return backends.ErrUnavailable.Errorf("the pool's identity cannot be read: %w; check its disk", err)
}

func volumesDir(p pool.Pool) string { return filepath.Join(p.Dir(), "volumes") }

// dataFile returns the path of the identity on the pool's disk. If volumes/ is a mount point the file is in there, so
// that it is always on the same disk as the volumes.
func dataFile(p pool.Pool) string {
	if mounted, _ := host.IsMountPoint(volumesDir(p)); mounted {
		return filepath.Join(volumesDir(p), "identity.json")
	}
	return filepath.Join(p.Dir(), "identity.json")
}

// ReadData returns the identity on the pool's disk. It refuses one written for a pool with another name, since volumes'
// keys depend on the pool's name.
func ReadData(p pool.Pool) (d Data, err error) {
	if err := readError(host.ReadDocument(dataFile(p), &d)); err != nil {
		return Data{}, err
	}
	if d.ID != "" && d.Name != p.Name {
		return Data{}, Renamed(p, d.Name)
	}
	return d, nil
}

// Renamed returns the error for a pool that was created under another name.
func Renamed(p pool.Pool, was string) error {
	return backends.ErrUnavailable.Errorf("pool %q was made as %s, and its volumes cannot be found under another name; give it and its directory the old name back", p.Name, backends.Quote(was))
}

// Establish returns the ID on the pool's disk, and first writes a new one if there is none that can be read.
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

// Relocation describes how a pool's backend or settings now point at different storage from this identity's. It returns
// "" if they do not. A list of servers counts as unchanged if any one of them remains.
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

// CheckDisk fails unless the identity on the pool's disk matches this one.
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
	// DriverDir is the directory in which the pool is installed, or empty if it is not.
	DriverDir string

	// Installed has no ID if the pool was installed by a release that had no identities.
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

// search finds the installation of a pool that was given as a file, or is the built-in pool.
func search(p pool.Pool, data Data) State {
	// Finding the plugin directory is slow, so skip it for a pool that has been used and has no identity.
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

// IsInUse reports whether a pool's directory has really been used. An older driver may have created it only for its
// log, while the pool's disk was absent.
func IsInUse(p pool.Pool) bool {
	if p.Kind.Reach != backends.OwnNode {
		return !errors.Is(host.CheckDir(filepath.Join(p.Dir(), "records")), fs.ErrNotExist)
	}
	entries, _ := host.ReadDir(volumesDir(p))
	return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return backends.IsKey(e.Name()) })
}

package identity

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// CheckMounted checks that the disk of a pool with no identity is mounted. It fails if the pool is under a mount point
// in fstab that is not mounted. For a pool that has been installed before, it also fails if the deepest existing
// directory on its path is empty, as a mount point is without its disk.
func CheckMounted(p pool.Pool, wasInstalled bool) error {
	if point := unmountedInFstab(p); point != "" {
		return backends.ErrUnavailable.Errorf("pool %q is below %s, which is in /etc/fstab but is not mounted; mount it, or remove its line if that disk is gone for good", p.Name, point)
	}
	nearest := p.Dir()
	for _, err := os.Stat(nearest); errors.Is(err, os.ErrNotExist); _, err = os.Stat(nearest) {
		nearest = filepath.Dir(nearest)
	}
	if mounted, _ := host.IsMountPoint(host.FollowLinks(nearest)); wasInstalled && nearest != p.Dir() && !mounted && isEmpty(nearest) {
		return backends.ErrUnavailable.Errorf("pool %[1]q has no directory, and %[2]s is empty, as if its disk were not mounted; mount it or, if the pool has no volumes, run `stowage --pool %[1]s install --new-storage`", p.Name, nearest)
	}
	return nil
}

func isEmpty(dir string) bool {
	f, err := os.Open(dir)
	if err != nil {
		return false
	}
	defer f.Close()
	_, err = f.Readdirnames(1)
	return errors.Is(err, io.EOF)
}

// unmountedInFstab returns the first mount point in fstab that is on the path to the pool's volumes and is not mounted.
func unmountedInFstab(p pool.Pool) string {
	fstab, _ := os.ReadFile("/etc/fstab") // not every node has one
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\134`, `\`)
	volumes := host.FollowLinks(volumesDir(p))
	for line := range strings.Lines(string(fstab)) {
		fields := strings.Fields(line)
		if len(fields) < 2 || strings.HasPrefix(fields[0], "#") || !filepath.IsAbs(fields[1]) {
			continue
		}
		point := filepath.Clean(unescape.Replace(fields[1]))
		// Resolve only the parents of a mount point until it is known to be on the path. It may belong to a dead
		// server, and block.
		if !host.Contains(point, volumesDir(p)) && !host.Contains(filepath.Join(host.FollowLinks(filepath.Dir(point)), filepath.Base(point)), volumes) {
			continue
		}
		if mounted, err := host.IsMountPoint(host.FollowLinks(point)); point != "/" && !mounted && err == nil {
			return point
		}
	}
	return ""
}

// diskOf names the pool's disk for a message.
func diskOf(p pool.Pool) string {
	if point := unmountedInFstab(p); point != "" {
		return point
	}
	return "the disk that holds " + p.Root
}

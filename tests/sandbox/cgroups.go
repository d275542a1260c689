package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// cgroupsVariable has a line "CGROUP MOUNTPOINT" for each hierarchy.
const cgroupsVariable = "STOWAGE_TEST_CGROUPS"

// makeCgroups makes one below the caller's in each hierarchy, so that the
// caller's limits still hold.
func makeCgroups() (made []string, err error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controllers, path := fields[1], fields[2]
		i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool {
			return m.FSType == "cgroup2" && controllers == "" || strings.Contains(","+m.VFSOptions+",", ","+controllers+",")
		})
		if i < 0 {
			continue
		}
		parent := filepath.Join(mounts[i].Mountpoint, path)
		cgroup, err := os.MkdirTemp(parent, "stowage-test-")
		if err != nil {
			return made, err
		}
		made = append(made, cgroup+" "+mounts[i].Mountpoint)
		if controllers == "cpuset" {
			// A new cpuset has no processors and no memory, and admits nobody.
			err = errors.Join(inherit(cgroup, "cpuset.cpus"), inherit(cgroup, "cpuset.mems"))
		}
		if err != nil {
			return made, err
		}
	}
	return made, nil
}

func inherit(cgroup, setting string) error {
	value, err := os.ReadFile(filepath.Join(filepath.Dir(cgroup), setting))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(cgroup, setting), value, 0)
}

// joinCgroups also puts each cgroup in the place of its hierarchy's root. With
// none, it hides the hierarchies, so that no process can move itself in the host's.
func joinCgroups() error {
	if os.Getenv(cgroupsVariable) == "" {
		return unix.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", unix.MS_RDONLY, "")
	}
	for line := range strings.Lines(os.Getenv(cgroupsVariable)) {
		cgroup, mountpoint, _ := strings.Cut(strings.TrimSpace(line), " ")
		if err := os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte("0"), 0); err != nil {
			return err
		}
		if err := unix.Mount(cgroup, mountpoint, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("binding %s: %w", cgroup, err)
		}
	}
	return nil
}

func removeCgroups(made []string) error {
	var dirs []string
	for _, line := range made {
		cgroup, _, _ := strings.Cut(line, " ")
		_ = filepath.WalkDir(cgroup, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return err
		})
	}
	deadline := time.Now().Add(30 * time.Second)
	for _, dir := range slices.Backward(dirs) {
		// A process leaves its cgroup a moment after it is reaped.
		for err := os.Remove(dir); err != nil; err = os.Remove(dir) {
			if time.Now().After(deadline) {
				return err
			}
			time.Sleep(50 * time.Millisecond)
		}
	}
	return nil
}

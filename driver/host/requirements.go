package host

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stowage/backends"
)

func kernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // it cannot fail
	return unix.ByteSliceToString(name.Release[:])
}

// KernelIsAtLeast compares the running kernel's version number. It knows nothing of features that a distribution has
// backported.
func KernelIsAtLeast(major, minor int) bool {
	var hasMajor, hasMinor int
	_, _ = fmt.Sscanf(kernelRelease(), "%d.%d", &hasMajor, &hasMinor)
	return cmp.Or(hasMajor-major, hasMinor-minor) >= 0
}

// NeedTools returns a finding for each tool that is not installed.
func NeedTools(severity backends.Severity, names ...string) (findings []backends.Finding) {
	for _, name := range names {
		if _, err := ToolPath(name); err != nil {
			findings = append(findings, backends.Finding{
				Check: "tools", Subject: name, Severity: severity, Problem: "it is not installed", Remedy: "install the package " + packageOf[name],
			})
		}
	}
	return findings
}

// NeedModule returns a finding unless the kernel has a filesystem or a driver, or can load it.
func NeedModule(severity backends.Severity, name string) []backends.Finding {
	filesystems, _ := os.ReadFile("/proc/filesystems")
	loadable, _ := os.ReadFile(filepath.Join("/lib/modules", kernelRelease(), "modules.dep"))
	if _, err := os.Stat("/sys/module/" + name); err == nil || strings.Contains(string(filesystems), "\t"+name+"\n") || strings.Contains(string(loadable), "/"+name+".ko") {
		return nil
	}
	return []backends.Finding{{
		Check: "kernel", Subject: name, Severity: severity, Problem: "this kernel neither has it nor can load it", Remedy: "install the kernel's modules, or a kernel that has it",
	}}
}

// NeedDevice returns a finding unless path, a device file that the kernel module provides, can be opened.
func NeedDevice(path, module string) []backends.Finding {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err == nil {
		f.Close()
		return nil
	}
	return []backends.Finding{{
		Check: "kernel", Subject: module, Severity: backends.Fault, Problem: err.Error(), Remedy: "run `modprobe " + module + "`; in a container, mount the node's /dev",
	}}
}

// FUSEMounts returns the FUSE mount points at or below dir. It reads the whole mount table.
func FUSEMounts(dir string) (points []string, err error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	for _, m := range mounts {
		if strings.HasPrefix(m.FSType, "fuse") {
			points = append(points, m.Mountpoint)
		}
	}
	return points, err
}

// Probe returns the space of the filesystem at dir. It fails after a few seconds if the filesystem does not answer, as
// when its client is dead or stuck.
func Probe(ctx context.Context, dir string) (backends.Space, error) {
	var space backends.Space
	err := withProbeTimeout(ctx, func() (err error) {
		space, _, err = FilesystemSpace(dir)
		return err
	})
	if err != nil {
		return backends.Space{}, err
	}
	return space, nil
}

// withProbeTimeout runs op with Within, for as long as working storage could need to answer.
func withProbeTimeout(ctx context.Context, op func() error) error {
	const timeout = 5 * time.Second
	shortCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := Within(shortCtx, op)
	if err != nil && ctx.Err() == nil && shortCtx.Err() != nil {
		return fmt.Errorf("it has not answered in %s", timeout)
	}
	return err
}

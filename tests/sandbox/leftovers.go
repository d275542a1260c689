package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// runUntilInterrupted outlives an interrupt, so that the caller can clean up.
func runUntilInterrupted(cmd *exec.Cmd) error {
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		<-interrupts
		_ = cmd.Process.Kill()
	}()
	return cmd.Wait()
}

// LoopDevices returns the loop devices whose backing files are, or were, below dir. It leaves out [Spares].
func LoopDevices(dir string) (devices []string) {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		if backing, _ := os.ReadFile(file); strings.Contains(string(backing), dir+"/") && !strings.HasPrefix(string(backing), spareFile) {
			devices = append(devices, "/dev/"+strings.Split(file, "/")[3])
		}
	}
	return devices
}

// LoopsOnTop returns the loop devices that are backed by one of the given devices, as a raw block volume's holder is.
func LoopsOnTop(devices []string) (loops []string) {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		backing, _ := os.ReadFile(file)
		// Seen from another root, the path has more at its start.
		if slices.Contains(devices, "/dev/"+filepath.Base(strings.TrimSpace(string(backing)))) {
			loops = append(loops, "/dev/"+strings.Split(file, "/")[3])
		}
	}
	return loops
}

// heldImages returns the loop devices that have another on top, and whose files are below dir. It
// goes by inode, since the kernel knows a file in a node's /var/lib only by its path within that mount.
func heldImages(dir string) (devices []string) {
	all, _ := filepath.Glob("/dev/loop[0-9]*")
	for _, holder := range LoopsOnTop(all) {
		backing, _ := os.ReadFile("/sys/block/" + filepath.Base(holder) + "/loop/backing_file")
		device := "/dev/" + filepath.Base(strings.TrimSpace(string(backing)))
		f, err := os.Open(device)
		if err != nil {
			continue
		}
		status, err := unix.IoctlLoopGetStatus64(int(f.Fd()))
		if f.Close(); err != nil {
			continue
		}
		_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
			var stat unix.Stat_t
			if filepath.Base(path) == "image" && unix.Lstat(path, &stat) == nil && stat.Dev == status.Device && stat.Ino == status.Inode {
				devices = append(devices, device)
			}
			return nil
		})
	}
	return devices
}

// freeLoopDevices is for tests that failed: no namespace holds a loop device.
func freeLoopDevices(scratch string) (err error) {
	devices := append(LoopDevices(filepath.Base(scratch)), heldImages(scratch)...)
	for _, device := range append(devices, LoopsOnTop(devices)...) {
		if f, openErr := os.Open(device); openErr == nil {
			err = errors.Join(err, unix.IoctlSetInt(int(f.Fd()), unix.LOOP_CLR_FD, 0), f.Close())
		}
	}
	return err
}

// Mounts returns the mount points at or below dir. A point with stacked mounts appears once for each.
func Mounts(t testing.TB, dir string) (points []string) {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err != nil {
		t.Fatal(err)
	}
	for _, m := range mounts {
		points = append(points, m.Mountpoint)
	}
	return points
}

// Leftovers lists what the engine and the kernel still hold for the pool whose
// directory is poolDir.
func Leftovers(t testing.TB, poolDir string) []string {
	t.Helper()
	leftovers := append(LoopDevices(poolDir), straySpares(poolDir)...)
	for _, point := range Mounts(t, poolDir) {
		leftovers = append(leftovers, "a mount at "+point)
	}
	for _, pattern := range []string{"records/*", "targets/*", "staging/*", "inline/*", "volumes/.*", "open/*", "clients/*", "pending/*", "jobs/*"} {
		paths, _ := filepath.Glob(filepath.Join(poolDir, pattern))
		leftovers = append(leftovers, paths...)
	}
	return leftovers
}

// Dir returns a new directory with a short path, which any user may enter. Unlike t.TempDir it is removed only after
// the sandbox has ended, so its removal never descends into a mount.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "t")
	if err == nil {
		err = os.Chmod(dir, 0o755)
	}
	if err != nil {
		t.Fatal(fmt.Errorf("making a directory: %w", err))
	}
	return dir
}

package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// spareFile starts the kernel's name for the file of a spare. The path of the spare's link follows it.
const spareFile = "/memfd:stowage-spare:"

// Spares returns the loop devices that image pools below dir keep for
// their volumes' next mounts. It maps each device to its link in its pool.
func Spares(dir string) map[string]string {
	spares := map[string]string{}
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		backing, _ := os.ReadFile(file)
		if link, ok := strings.CutPrefix(string(backing), spareFile); ok && strings.HasPrefix(link, dir+"/") {
			spares["/dev/"+strings.Split(file, "/")[3]] = strings.TrimSuffix(link, " (deleted)\n")
		}
	}
	return spares
}

// straySpares describes the spares that gc would not find, those whose volumes are
// gone, and those that have lost their file, so that any program could be given them.
func straySpares(poolDir string) (strays []string) {
	links, err := os.ReadDir(filepath.Join(poolDir, "spares"))
	if err != nil {
		return nil // there have been none, or the test has unmounted or replaced the pool's disk
	}
	for _, link := range links {
		device, _ := os.Readlink(filepath.Join(poolDir, "spares", link.Name()))
		if sys := "/sys/block/" + filepath.Base(device); host.MayExist(sys) && !host.MayExist(sys+"/loop") {
			strays = append(strays, "the spare "+device+", which has no file")
		}
	}
	// A pool outside the scratch directory, such as the built-in one, has the same path as those of other tests.
	isUnique := strings.HasPrefix(poolDir, scratchPrefix)
	for device, link := range Spares(poolDir) {
		target, _ := os.Readlink(link)
		if target != device && isUnique {
			strays = append(strays, "the spare "+device+", which has no link")
		} else if target == device && !host.MayExist(filepath.Join(poolDir, "volumes", filepath.Base(link))) {
			strays = append(strays, "the spare "+device+", which has no volume")
		}
	}
	return strays
}

// removeOrphanedSpares removes the spares of pools that have gone with a sandbox. A pool
// on a test's node has no path that shows whose it was, so this goes by the missing link.
// It leaves those of other sandboxes' scratch directories, whose links may be on mounts that it cannot see.
func removeOrphanedSpares(scratch string) (err error) {
	for device, link := range Spares("") {
		isAnothers := strings.HasPrefix(link, scratchPrefix) && !strings.HasPrefix(link, scratch+"/")
		if !isAnothers && !host.MayExist(link) {
			err = errors.Join(err, removeSpare(device))
		}
	}
	return err
}

func removeSpare(path string) error {
	device, err := os.Open(path)
	if err != nil {
		return nil //nolint:nilerr // another sandbox has removed it
	}
	status, err := unix.IoctlLoopGetStatus64(int(device.Fd()))
	if err != nil || !strings.HasPrefix(unix.ByteSliceToString(status.File_name[:]), "stowage-spare:") {
		return device.Close() // a mount has taken it meanwhile
	}
	if err := errors.Join(unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0), device.Close()); err != nil {
		return err
	}
	control, err := os.Open("/dev/loop-control")
	if err != nil {
		return err
	}
	_ = unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, int(status.Number)) // refused if it is in use again
	return control.Close()
}

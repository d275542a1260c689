// Package finder finds the block device of a disk that has been attached to this machine. It reads sysfs and queries
// the devices, so it does not need udev. It never trusts a device name that a cloud reports, such as /dev/vdb, because
// the kernel may have chosen another.
package finder

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

const (
	// shortSerial is the length to which virtio-blk truncates a serial number.
	shortSerial = 20

	rescanPeriod = time.Second
)

// Address identifies a disk's device: by its LUN if that is set, and otherwise by its Serial or its WWN. If both of
// those are set, a device that has either matches.
type Address struct {
	Serial string
	WWN    string
	LUN    *LUN

	// Header is how many bytes smaller than the disk its device may be. A hypervisor that decrypts the disk hides the
	// encryption header.
	Header int64
}

// LUN is a disk's position on a SCSI or NVMe controller.
type LUN struct {
	Number int

	// SCSIControllers holds a substring of the sysfs path of each controller for data disks. It is needed because the
	// system disk may have the same LUN on another controller.
	SCSIControllers []string

	// NVMeModel is the NVMe controller's model. A namespace's ID is its LUN plus NVMeOffset.
	NVMeModel  string
	NVMeOffset int
}

func (a Address) String() string {
	switch {
	case a.LUN != nil:
		return "LUN " + strconv.Itoa(a.LUN.Number)
	case a.Serial == "":
		return "WWN " + a.WWN
	}
	return "serial " + a.Serial
}

func sysfs(path string) string {
	return filepath.Join(cmp.Or(os.Getenv("STOWAGE_SYSFS"), "/sys"), path)
}

// entry is a block device's directory in sysfs.
type entry string

func (e entry) read(name string) []byte {
	content, _ := os.ReadFile(filepath.Join(string(e), name)) // a missing file reads as empty; most devices have only a few
	return content
}

func (e entry) text(name string) string { return trim(e.read(name)) }

func trim(b []byte) string { return strings.Trim(string(b), " \n\x00") }

// identifiers returns the device's serial numbers and WWNs, from sysfs and from the SCSI VPD pages 0x80 and 0x83 that
// SPC-4 defines.
func (e entry) identifiers() (serials, wwns []string) {
	const header, naa, t10 = 4, 3, 1
	serials = []string{e.text("serial")}
	if page := e.read("device/vpd_pg80"); len(page) > header {
		serials = append(serials, trim(page[header:]))
	}
	page := e.read("device/vpd_pg83")
	for page = page[min(header, len(page)):]; len(page) >= header && len(page) >= header+int(page[3]); page = page[header+int(page[3]):] {
		kind, ofTheDisk, value := page[1]&0x0f, page[1]&0x30 == 0, page[header:header+int(page[3])]
		switch words := bytes.Fields(value); {
		case !ofTheDisk || len(words) == 0:
		case kind == naa:
			wwns = append(wwns, hex.EncodeToString(value))
		case kind <= t10:
			serials = append(serials, trim(words[len(words)-1])) // the last word, after any vendor and model
		}
	}
	return serials, wwns
}

func (e entry) matches(a Address) bool {
	// Skip partitions and hidden devices. A hidden device is one path to a multipath NVMe namespace, which has its own
	// entry.
	if e.text("partition") != "" || e.text("hidden") == "1" {
		return false
	}
	if a.LUN != nil {
		return e.isAt(*a.LUN)
	}
	serials, wwns := e.identifiers()
	switch {
	case a.WWN != "" && slices.Contains(wwns, strings.ToLower(a.WWN)):
		return true
	case a.Serial == "":
		return false
	case e.text("device/model") == googleModel:
		return e.googleName() == a.Serial
	}
	// Accept a truncated serial only for a UUID, whose prefix is still unique. The prefix of a name could be another
	// disk's whole name.
	return slices.Contains(serials, a.Serial) || remote.IsUUID(a.Serial) && slices.Contains(serials, a.Serial[:shortSerial])
}

func (e entry) isAt(lun LUN) bool {
	if e.text("device/model") == lun.NVMeModel {
		return e.text("nsid") == strconv.Itoa(lun.Number+lun.NVMeOffset)
	}
	// A SCSI device is named HOST:CHANNEL:TARGET:LUN.
	place, _ := filepath.EvalSymlinks(filepath.Join(string(e), "device"))
	return strings.HasSuffix(place, ":"+strconv.Itoa(lun.Number)) &&
		slices.ContainsFunc(lun.SCSIControllers, func(controller string) bool { return strings.Contains(place, controller) })
}

// find returns the one device that has the address, or "" if there is none. It fails if there are several.
func find(a Address) (entry, error) {
	dirs, err := filepath.Glob(sysfs("class/block/*"))
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return !entry(dir).matches(a) })
	if len(dirs) > 1 {
		return "", backends.ErrConflict.Errorf("both %s and %s have the %s, so neither is used; detach the one that is not the volume", filepath.Base(dirs[0]), filepath.Base(dirs[1]), a)
	}
	if len(dirs) == 0 {
		return "", err
	}
	return entry(dirs[0]), nil
}

func (e entry) deviceFile() string { return "/dev/" + filepath.Base(string(e)) }

func entryOf(device string) entry { return entry(sysfs("class/block/" + filepath.Base(device))) }

// open opens the device. It fails if the node in /dev is missing or has another device's number.
func (e entry) open() (*os.File, error) {
	f, err := os.Open(e.deviceFile())
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if unix.Fstat(int(f.Fd()), &stat) != nil || fmt.Sprintf("%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev)) != e.text("dev") {
		f.Close()
		return nil, fmt.Errorf("%s is another device", e.deviceFile())
	}
	return f, nil
}

// size returns the device's size in bytes, or zero if it cannot be opened.
func (e entry) size() int64 {
	f, err := e.open()
	if err != nil {
		return 0
	}
	defer f.Close()
	size, _ := f.Seek(0, io.SeekEnd)
	return size
}

func (e entry) hasSize(disk, header int64) bool {
	size := e.size()
	return size > 0 && disk-header <= size && size <= disk
}

// Find returns the path of the disk's device, or "" if it has none at present.
func Find(a Address) (string, error) {
	e, err := find(a)
	if e == "" {
		return "", err
	}
	return e.deviceFile(), nil
}

// Await waits until exactly one device has the disk's address and its size, and returns its path.
func Await(ctx context.Context, a Address, size int64) (device string, err error) {
	var e entry
	var lastScan time.Time
	err = remote.Until(ctx, func() (_ bool, err error) {
		if e, err = find(a); err != nil || e != "" && e.hasSize(size, a.Header) {
			return true, err
		}
		if time.Since(lastScan) > rescanPeriod {
			lastScan = time.Now()
			rescan(e)
		}
		return false, nil
	})
	switch {
	case err == nil:
		return e.deviceFile(), nil
	case ctx.Err() == nil:
		return "", err
	case e != "":
		return "", backends.ErrUnavailable.Errorf("%s has the %s, but %s and not the disk's %s, so it is not used; try again",
			e.deviceFile(), a, backends.FormatSize(e.size()), backends.FormatSize(size))
	}
	return "", backends.ErrUnavailable.Errorf("the disk is attached, but no device with the %s has appeared; see dmesg, and check that this machine is the instance of its hostname", a)
}

// Forget deletes a SCSI device from the kernel before its disk is detached, for buses that do not report removals. A
// stale device would be mistaken for the next disk at that address. If the disk stays attached after all, Await's
// rescan finds it again.
func Forget(device string) { writeSysfs(filepath.Join(string(entryOf(device)), "device/delete"), "1") }

// Generation returns a value that distinguishes a device from a later one with the same name, or "" if there is no such
// device.
func Generation(device string) string {
	var stat unix.Stat_t
	if unix.Stat(string(entryOf(device)), &stat) != nil {
		return ""
	}
	return strconv.FormatUint(stat.Ino, 10) // sysfs gives each new entry a higher inode number
}

// rescan makes the kernel read the size of the device that was found or, if none was, scan every SCSI host. Not every
// hypervisor notifies the guest of a new disk or a new size.
func rescan(found entry) {
	files, what := []string{filepath.Join(string(found), "device/rescan")}, "1"
	if found == "" {
		files, _ = filepath.Glob(sysfs("class/scsi_host/*/scan"))
		what = "- - -"
	}
	for _, file := range files {
		writeSysfs(file, what) // Await's next poll shows whether it helped
	}
}

// writeSysfs writes to a file in sysfs. It ignores errors, since not every device has the file.
func writeSysfs(file, what string) {
	if f, err := os.OpenFile(file, os.O_WRONLY, 0); err == nil {
		_, _ = f.WriteString(what)
		f.Close()
	}
}

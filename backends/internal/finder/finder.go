// Package finder finds the device of a disk that was attached to this machine.
// It asks sysfs and the devices, and so needs no udev. It never goes by a name that
// a cloud reports, such as /dev/vdb, which is only the cloud's guess.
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
	// shortSerial is all that virtio-blk has room for.
	shortSerial = 20

	rescanPeriod = time.Second
)

// Address is how a disk shows itself to the machine: by its LUN, or else by
// its Serial or its WWN. Where both of those are set, either will do.
type Address struct {
	Serial string
	WWN    string
	LUN    *LUN

	// Header is how much smaller than the disk its device may be, where the hypervisor decrypts it.
	Header int64
}

// LUN is a place on a controller.
type LUN struct {
	Number int

	// SCSIControllers has a part of the sysfs path of each controller for data disks. The
	// system disk has the same number on another.
	SCSIControllers []string

	// NVMeModel is that of the controller, and NVMeOffset what it adds to a
	// LUN to make a namespace id.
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
	content, _ := os.ReadFile(filepath.Join(string(e), name)) // most devices lack most files
	return content
}

func (e entry) text(name string) string { return trim(e.read(name)) }

func trim(b []byte) string { return strings.Trim(string(b), " \n\x00") }

// identifiers reads the SCSI pages 0x80 and 0x83, as SPC-4 lays them out.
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
			serials = append(serials, trim(words[len(words)-1])) // after any vendor and model
		}
	}
	return serials, wwns
}

func (e entry) is(a Address) bool {
	// A hidden device is one path to an NVMe namespace, which has an entry of its own.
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
	// The start of a UUID is still unique. The start of a name may be another disk's whole name.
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

// find is empty if the disk is not there.
func find(a Address) (entry, error) {
	dirs, err := filepath.Glob(sysfs("class/block/*"))
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return !entry(dir).is(a) })
	if len(dirs) > 1 {
		return "", backends.ErrConflict.Errorf("both %s and %s have the %s, so neither is used; detach the one that is not the volume", filepath.Base(dirs[0]), filepath.Base(dirs[1]), a)
	}
	if len(dirs) == 0 {
		return "", err
	}
	return entry(dirs[0]), nil
}

func (e entry) node() string { return "/dev/" + filepath.Base(string(e)) }

func entryOf(device string) entry { return entry(sysfs("class/block/" + filepath.Base(device))) }

// open fails until the node in /dev is this very device.
func (e entry) open() (*os.File, error) {
	f, err := os.Open(e.node())
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if unix.Fstat(int(f.Fd()), &stat) != nil || fmt.Sprintf("%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev)) != e.text("dev") {
		f.Close()
		return nil, fmt.Errorf("%s is another device", e.node())
	}
	return f, nil
}

// size is zero for a device that cannot be opened.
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

// Find returns the disk's device, or nothing if it has none now.
func Find(a Address) (string, error) {
	e, err := find(a)
	if e == "" {
		return "", err
	}
	return e.node(), nil
}

// Await returns the one device that has both the disk's address and its size.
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
		return e.node(), nil
	case ctx.Err() == nil:
		return "", err
	case e != "":
		return "", backends.ErrUnavailable.Errorf("%s has the %s, but %s and not the disk's %s, so it is not used; try again",
			e.node(), a, backends.FormatSize(e.size()), backends.FormatSize(size))
	}
	return "", backends.ErrUnavailable.Errorf("the disk is attached, but no device with the %s has appeared; see dmesg, and check that this machine is the instance of its hostname", a)
}

// Forget takes the device of a disk that is about to be detached from the kernel, for a
// bus that does not report removals. A device that lingered would lend this disk's
// address to the next one in its place. Await finds the disk again if it stays.
func Forget(device string) { request(filepath.Join(string(entryOf(device)), "device/delete"), "1") }

// Generation tells a device from a later one that has its name. It is empty if there is none.
func Generation(device string) string {
	var stat unix.Stat_t
	if unix.Stat(string(entryOf(device)), &stat) != nil {
		return ""
	}
	return strconv.FormatUint(stat.Ino, 10) // sysfs counts its inodes upwards
}

// rescan prompts the kernel, which not every hypervisor tells of a new disk or a new size.
func rescan(found entry) {
	files, what := []string{filepath.Join(string(found), "device/rescan")}, "1"
	if found == "" {
		files, _ = filepath.Glob(sysfs("class/scsi_host/*/scan"))
		what = "- - -"
	}
	for _, file := range files {
		request(file, what) // the next round shows whether it helped
	}
}

// request writes to a file in sysfs that not every device has.
func request(file, what string) {
	if f, err := os.OpenFile(file, os.O_WRONLY, 0); err == nil {
		_, _ = f.WriteString(what)
		f.Close()
	}
}

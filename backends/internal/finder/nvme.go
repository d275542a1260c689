package finder

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// googleModel is that of the NVMe controller on which Compute Engine puts its disks.
const googleModel = "nvme_card-pd"

// identifyNamespace is a variable because only Compute Engine has a device that answers as its disks do.
var identifyNamespace = askNamespace

// googleName returns the name with which a disk was attached. sysfs lacks it, and the link that udev
// makes can be missing or stale, so this asks the device, as Google's google_nvme_id does.
func (e entry) googleName() string {
	const vendorSpecific = 384
	page, err := identifyNamespace(e)
	if err != nil {
		return ""
	}
	var disk struct {
		Name string `json:"device_name"`
	}
	_ = json.NewDecoder(bytes.NewReader(page[vendorSpecific:])).Decode(&disk) // a disk with no name is nobody's
	return disk.Name
}

// adminCommand is struct nvme_passthru_cmd of linux/nvme_ioctl.h.
type adminCommand struct {
	opcode, _ uint8
	_         uint16
	namespace uint32
	_         [2]uint32
	_, data   uint64
	_, length uint32
	_         [6]uint32 // command dwords 10 to 15. With these zero, Identify describes a namespace
	_, _      uint32
}

// askNamespace returns the Identify Namespace data structure of the NVMe specification.
func askNamespace(e entry) (*[4096]byte, error) {
	const ioctlAdminCommand, identify = 0xc0484e41, 0x06
	namespace, err := strconv.ParseUint(e.text("nsid"), 10, 32)
	if err != nil {
		return nil, err
	}
	f, err := e.open()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	page := new([4096]byte)
	var pinner runtime.Pinner // the command holds its address as a number
	pinner.Pin(page)
	defer pinner.Unpin()
	command := adminCommand{opcode: identify, namespace: uint32(namespace), data: uint64(uintptr(unsafe.Pointer(page))), length: uint32(len(page))}
	switch status, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), ioctlAdminCommand, uintptr(unsafe.Pointer(&command))); {
	case errno != 0:
		return nil, os.NewSyscallError("ioctl", errno)
	case status != 0:
		return nil, errors.New("the controller refuses to identify the namespace")
	}
	return page, nil
}

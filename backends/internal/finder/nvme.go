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

// googleModel is the model of the NVMe controller to which Compute Engine attaches its disks.
const googleModel = "nvme_card-pd"

// identifyNamespace is a variable so that tests can replace it. No device outside Compute Engine answers as its disks
// do.
var identifyNamespace = queryNamespace

// googleName returns the device name with which a Compute Engine disk was attached. sysfs does not have it, and udev's
// link can be missing or stale, so this queries the device, as Google's google_nvme_id does.
func (e entry) googleName() string {
	const vendorSpecific = 384
	page, err := identifyNamespace(e)
	if err != nil {
		return ""
	}
	var disk struct {
		Name string `json:"device_name"`
	}
	_ = json.NewDecoder(bytes.NewReader(page[vendorSpecific:])).Decode(&disk) // on failure the name is empty, and matches no disk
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
	_         [6]uint32 // command dwords 10 to 15; when they are zero, Identify describes a namespace
	_, _      uint32
}

// queryNamespace returns the Identify Namespace data structure of the NVMe specification.
func queryNamespace(e entry) (*[4096]byte, error) {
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
	var pinner runtime.Pinner // the command holds the page's address as an integer, which the garbage collector cannot see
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

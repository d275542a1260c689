package clouds

import (
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// Machines is the hardware of a cloud: a file for each disk, and a sysfs tree for each machine.
type Machines struct {
	// Zones has each machine, with the last character of its zone's name.
	Zones map[string]string

	t       testing.TB
	dir     string
	mutex   sync.Mutex
	plugged map[string]plug

	attachments int

	// stale has, by their places, the devices that have outlasted their disks. It is nil until Linger.
	stale map[string]plug
}

type plug struct{ device, entry, place string }

// NewMachines makes the machines.
func NewMachines(t testing.TB, zones map[string]string) *Machines {
	m := &Machines{Zones: zones, t: t, dir: sandbox.Dir(t), plugged: map[string]plug{}}
	for name := range zones {
		assert.NoError(t, os.MkdirAll(filepath.Join(m.Sysfs(name), "class/block"), 0o755))
	}
	return m
}

// Sysfs returns the path of a machine's sysfs tree.
func (m *Machines) Sysfs(machine string) string { return filepath.Join(m.dir, machine) }

// Plugged counts the disks that are attached.
func (m *Machines) Plugged() int {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return len(m.plugged)
}

// Attachments counts all attachments so far, including those that have ended.
func (m *Machines) Attachments() int {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.attachments
}

// Linger makes each device outlast its disk, and hide the next one in its place, unless its
// device/delete has been written to. kubernetes/kubernetes issue 75619 has a pod on such a device.
func (m *Machines) Linger() {
	m.stale = map[string]plug{}
	m.t.Cleanup(func() {
		for _, p := range m.stale {
			m.remove(p)
		}
	})
}

func (m *Machines) file(disk string) string { return filepath.Join(m.dir, backends.Key("", disk)) }

func (m *Machines) run(argv ...string) string {
	output, err := harness.Try(exec.Command(argv[0], argv[1:]...))
	assert.NoError(m.t, err)
	return output
}

// size makes a disk, or grows it.
func (m *Machines) size(disk string, bytes int64) string {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.run("truncate", fmt.Sprint("--size=", bytes), m.file(disk))
	if p, ok := m.plugged[disk]; ok {
		m.run("losetup", "--set-capacity", p.device)
	}
	return m.file(disk)
}

func (m *Machines) destroy(disk string) { _ = os.Remove(m.file(disk)) }

// attach shows a disk to a machine, with files in its sysfs entry. If place is
// set, the entry's device is there.
func (m *Machines) attach(machine, disk, place string, files map[string]string) {
	m.attachBehind(0, machine, disk, place, files)
}

// attachBehind is attach for a disk whose first bytes the hypervisor keeps to itself.
func (m *Machines) attachBehind(header int64, machine, disk, place string, files map[string]string) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.attachments++
	if old, lingers := m.stale[filepath.Join(m.Sysfs(machine), "devices", place)]; lingers {
		delete(m.stale, old.place)
		if request, _ := os.ReadFile(filepath.Join(old.place, "delete")); len(request) == 0 {
			m.plugged[disk] = old
			return
		}
		m.remove(old)
	}
	device := m.run("losetup", "--find", "--show", fmt.Sprint("--offset=", header), m.file(disk))
	name := filepath.Base(device)
	draft, entry := filepath.Join(m.Sysfs(machine), name), filepath.Join(m.Sysfs(machine), "class/block", name)
	if place == "" {
		place = name
	}
	place = filepath.Join(m.Sysfs(machine), "devices", place)
	m.run("sh", "-ec", `rm -rf "$1"; mkdir -p "$0" "$1"; ln -s "$1" "$0/device"; cat /sys/block/`+name+`/dev >"$0/dev"`, draft, place)
	for file, content := range files {
		assert.NoError(m.t, os.WriteFile(filepath.Join(draft, file), []byte(content), 0o644))
	}
	assert.NoError(m.t, os.Rename(draft, entry))
	m.plugged[disk] = plug{device, entry, place}
}

func (m *Machines) detach(disk string) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	p, ok := m.plugged[disk]
	delete(m.plugged, disk)
	if ok && m.stale != nil {
		m.stale[p.place] = p
	} else if ok {
		m.remove(p)
	}
}

func (m *Machines) remove(p plug) {
	assert.NoError(m.t, os.RemoveAll(p.entry))
	m.run("losetup", "--detach", p.device)
}

// page83 is a SCSI device identification page with one designator, as SPC-4 lays it out.
func page83(codeSet, kind byte, value string) map[string]string {
	return map[string]string{"device/vpd_pg83": string([]byte{0, 0x83, 0, byte(4 + len(value)), codeSet, kind, 0, byte(len(value))}) + value}
}

func wwnPage(wwn string) map[string]string {
	value, _ := hex.DecodeString(wwn)
	return page83(1, 3, string(value))
}

package clouds

import (
	"path/filepath"
	"slices"

	"github.com/stretchr/testify/assert"

	"stowage/driver/host"
)

// Flocker's agents, which follow DATASET_TRANSITIONS and MountBlockDevice in
// node/agents/blockdevice.py, on loop devices.

func (f *Flocker) mountPoint(d *flockerDataset) string {
	return filepath.Join(f.Sysfs(f.nodes[d.mountedOn].name), "flocker", d.ID)
}

// converge takes each dataset one step on. With FailLate the agents get nowhere,
// and tell nobody, until the fault is cleared.
func (f *Flocker) converge() {
	unsettled := f.faults.FailLate
	for _, d := range f.datasets {
		unsettled = !f.faults.FailLate && f.advance(d) || unsettled
	}
	if unsettled && len(f.datasets) > 0 {
		f.later(f.converge)
	}
}

// advance leaves a dataset on the node that has its lease, as NotInUseDatasets in node/_deploy.py does.
func (f *Flocker) advance(d *flockerDataset) (changed bool) {
	switch {
	case d.mountedOn != "" && (f.leases[d.ID] == d.mountedOn || d.mountedOn == d.Primary && !d.Deleted):
		return false
	case d.mountedOn != "":
		f.unmount(d)
	case d.Deleted && d.exists:
		f.destroy(d.ID)
		d.exists = false
	case d.Deleted:
		return false
	case !d.exists:
		f.format(d)
	default:
		f.mount(d)
	}
	return true
}

func (f *Flocker) format(d *flockerDataset) {
	f.run("mkfs.ext4", "-q", "-m0", f.size(d.ID, max(d.Size, 64<<20)))
	d.exists = true
}

func (f *Flocker) onNode(script string, args ...string) string {
	return f.run(slices.Concat(f.Enter, []string{"sh", "-ec", script}, args)...)
}

func (f *Flocker) mount(d *flockerDataset) {
	d.mountedOn = d.Primary
	f.onNode(`mkdir -p "$1"; mount -o loop "$0" "$1"; cd "$1"
		if [ "$(ls -A)" = lost+found ]; then rmdir lost+found; chmod 777 .; fi`, f.file(d.ID), f.mountPoint(d))
}

// unmount fails the test if a pod still has the dataset, whose device a real agent would now pull away.
func (f *Flocker) unmount(d *flockerDataset) {
	dir := f.mountPoint(d)
	assert.Equal(f.t, dir, f.onNode(`findmnt -rno TARGET -S "$(findmnt -no SOURCE "$0")"`, dir), "it is taken from a node that uses it")
	f.onNode(`umount "$0"; rmdir "$0"`, dir)
	d.mountedOn = ""
}

func (f *Flocker) stopAgents() {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	for _, d := range f.datasets {
		if d.mountedOn != "" {
			f.unmount(d)
		}
	}
	clear(f.datasets)
}

// addDataset makes one with no size limit, which is between nodes until the configuration next changes.
func (f *Flocker) addDataset(name string) (existing, file string) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	d := &flockerDataset{flockerSpec: flockerSpec{Metadata: map[string]string{"name": name}}, ID: host.NewFilesystemID()}
	for id := range f.nodes {
		d.Primary = id
	}
	f.datasets[d.ID] = d
	f.format(d)
	return d.ID, f.file(d.ID)
}

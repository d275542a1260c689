package kills

import (
	"slices"
	"strings"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

var (
	raw         = harness.Named("other", "volumeMode", "Block")
	rawReadOnly = harness.Named("other", "volumeMode", "Block", "readOnly", "true")
	newRaw      = harness.Named("other", "volumeMode", "Block", "size", size)
)

// blockCalls are those on the raw block volume "other", for which "m" is a file.
func blockCalls() []call {
	calls := []call{
		{name: "provision-block", prepare: just("provision", newRaw), undo: removeRaw("")},
		{name: "mount-block", prepare: after(fillRaw, "mount", "m", raw), usesDir: true, content: others, undo: removeRaw(others)},
		{name: "mount-block-beside-writer", prepare: after(writeRawAt("first"), "mount", "m", rawReadOnly), usesDir: true, content: others, undo: func(d harness.Driver, _ bool) {
			require.Equal(d.T, others, d.ReadDevice(d.Path("first")))
			d.Unmount(d.Path("first"))
			removeRaw(others)(d, true)
		}},
		{name: "unmount-block", prepare: after(writeRawAt("m"), "unmount", "m"), usesDir: true, content: others, undo: removeRaw(others)},
		{name: "expandfs-block", prepare: after(readRaw, "expandfs", raw, "", "", "48Mi", size), undo: checkRawGrowth},
		{name: "snapshot-block", needs: Copies, prepare: after(writeRawAt("m"), "snapshot", "create", "--reuse", "other", "monday"), content: others, undo: checkRawSnapshot},
	}
	for i := range calls {
		calls[i].isBlock = true
	}
	return calls
}

// thinning is how many times fewer of a call's steps are tried. A raw block volume's
// last unmount looks at every process, and so has very many.
func (c call) thinning() int {
	if c.isBlock && !harness.Soaking() {
		return sampleStride
	}
	return 1
}

func writeRawAt(path string) func(harness.Driver) {
	return func(d harness.Driver) { d.WriteDevice(d.Mount(path, newRaw), others) }
}

func fillRaw(d harness.Driver) {
	writeRawAt("other")(d)
	d.Unmount(d.Path("other"))
}

func readRaw(d harness.Driver) {
	fillRaw(d)
	d.Mount("reader", rawReadOnly)
}

func removeRaw(content string) func(harness.Driver, bool) {
	return func(d harness.Driver, finished bool) {
		d.RequireNoLeftovers()
		require.NoFileExists(d.T, d.Path("m"))
		if outcome(d, finished || content != "", true, slices.Contains(d.Names(), "other")) {
			require.Equal(d.T, content, d.ReadDevice(d.Mount("other", raw)))
			d.Unmount(d.Path("other"))
			d.OK("delete", raw)
		}
	}
}

func checkRawGrowth(d harness.Driver, finished bool) {
	reader := d.Path("reader")
	if !finished {
		d.Mount("other", raw) // it finishes a growth that has begun
	}
	grown := d.Describe("other").Size
	outcome(d, finished, true, grown == 48<<20)
	require.Equal(d.T, grown, d.DeviceSize(reader))
	require.Equal(d.T, others, d.ReadDevice(reader))
	d.Unmount(reader, d.Path("other"))
	removeRaw(others)(d, true)
}

func checkRawSnapshot(d harness.Driver, finished bool) {
	removeRaw(others)(d, true)
	if outcome(d, finished, true, strings.Contains(d.Text("snapshot", "ls"), "monday")) {
		d.OK("provision", harness.Named("other", "volumeMode", "Block", "fromSnapshot", "monday"))
		removeRaw(others)(d, true)
		d.Text("snapshot", "rm", "monday")
	}
}

package kills

import (
	"os"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
)

// call starts, and must end, with only the volume "data", which holds the seed and is idle.
type call struct {
	name  string
	needs Ability

	// prepare returns the call's arguments.
	prepare func(harness.Driver) []string

	// usesDir is set if the call mounts or unmounts the directory "m", and content is what that must hold.
	usesDir bool
	content string

	// isBlock is set for a call on a raw block volume, which needs Devices.
	isBlock bool

	// isLong is set if the call has no deadline, and so would wait for ever for a step that hangs.
	isLong bool

	// refusal is what a repeat may say, where that is not success.
	refusal string

	// undo checks that the call's effect is whole or absent, and whole if the call has finished.
	undo func(d harness.Driver, finished bool)
}

// Ephemeral is the full name of one of the volumes that the calls make.
const Ephemeral = "shop/scratch/uid"

const (
	seed   = "precious"
	others = "other's"
	size   = "16Mi"
)

var (
	data      = harness.Named("data")
	other     = harness.Named("other")
	xfs       = harness.Named("other", "size", "300Mi", "fsType", "xfs")
	ephemeral = harness.FromPod("shop", "scratch", "size", size, "ephemeral", "true", "kubernetes.io/pod.uid", "uid")
)

func just(args ...string) func(harness.Driver) []string {
	return func(harness.Driver) []string { return args }
}

func after(setUp func(harness.Driver), args ...string) func(harness.Driver) []string {
	return func(d harness.Driver) []string {
		setUp(d)
		return args
	}
}

// rewritten mounts the volume, and leaves it with data that only the unmount will write.
func rewritten(verb ...string) func(harness.Driver) {
	return func(d harness.Driver) {
		d.OK(append(verb, data)...)
		require.NoError(d.T, os.Remove(d.Path("m", "file")))
		d.Write(d.Path("m"), seed)
	}
}

// The driver's working directory is the test's, so "m" is a path.
func calls() []call {
	attach := func(d harness.Driver) { d.OK("attach", data, "node") }
	return []call{
		{name: "provision", prepare: just("provision", harness.Named("other", "size", size)), undo: removeOther("", true)},
		{name: "delete", prepare: after(fillOther, "delete", other), undo: removeOther(others, false)},
		{name: "mount", prepare: just("mount", "m", data), usesDir: true, content: seed},
		{name: "mount-new", prepare: just("mount", "m", harness.Named("other", "size", size)), usesDir: true, undo: removeOther("", true)},
		{
			name: "mount-second", prepare: after(func(d harness.Driver) { d.Mount("first", data) }, "mount", "m", data), usesDir: true, content: seed,
			undo: func(d harness.Driver, _ bool) {
				require.Equal(d.T, seed, d.Read(d.Path("first")))
				d.Unmount(d.Path("first"))
			},
		},
		{name: "mount-read-only", prepare: just("mount", "m", harness.Named("data", "readOnly", "true")), usesDir: true, content: seed},
		{name: "mount-growing", prepare: after(growOther, "mount", "m", other), usesDir: true, content: others, undo: func(d harness.Driver, _ bool) { checkGrowth(d, true) }},
		{name: "mount-blank", needs: Images, prepare: after(blankOther, "mount", "m", other), usesDir: true, undo: removeOther("", true)},
		{name: "mount-damaged", needs: Images, prepare: after(damageOther, "mount", "m", other), usesDir: true, content: others, undo: removeOther(others, true)},
		{name: "unmount", prepare: after(rewritten("mount", "m"), "unmount", "m"), usesDir: true, content: seed},
		{name: "mount-ephemeral", prepare: just("mount", "m", ephemeral), usesDir: true, undo: endPod},
		{name: "unmount-ephemeral", prepare: after(func(d harness.Driver) { d.Mount("m", ephemeral) }, "unmount", "m"), usesDir: true, undo: endPod},
		{name: "mountdevice", prepare: just("mountdevice", "m", "", data), usesDir: true, content: seed},
		{name: "unmountdevice", prepare: after(rewritten("mountdevice", "m", ""), "unmountdevice", "m"), usesDir: true, content: seed},
		{name: "attach", needs: Devices, prepare: just("attach", data, "node"), undo: detach(true)},
		{name: "detach", needs: Devices, prepare: after(attach, "detach", "data", "node"), undo: detach(false)},
		{name: "expandfs", prepare: after(fillOther, "expandfs", other, "", "", "48Mi", size), undo: checkGrowth},
		{name: "expandvolume", prepare: after(fillOther, "expandvolume", other, "", "48Mi", size), undo: checkGrowth},
		{
			name: "mount-xfs-read-only", needs: Images, prepare: after(fillXFS, "mount", "m", harness.Named("other", "readOnly", "true")),
			usesDir: true, content: others, undo: removeOther(others, true),
		},
		{name: "provision-xfs", needs: Images, prepare: just("provision", xfs), undo: removeOther("", true)},
		{name: "expandfs-xfs", needs: Images, prepare: after(fillXFS, "expandfs", other, "", "", "400Mi", "300Mi"), undo: checkXFSGrowth},
		{name: "grant", prepare: just("grant", "data", "shop"), undo: func(d harness.Driver, finished bool) {
			require.True(d.T, !finished || d.Describe("data").Owner == "shop")
			d.Text("grant", "data", "bank")
		}},
		{name: "gc", prepare: after(func(d harness.Driver) { require.NoError(d.T, unix.Unmount(d.Mount("m", data), 0)) }, "gc")},
		{name: "export", prepare: just("export", "data", "data.tar"), isLong: true, undo: removeArchive},
		{name: "import", prepare: after(writeArchive, "import", "other", "other.tar", "--size", size), isLong: true, refusal: "exists", undo: removeOther(others, true)},
		{name: "clone", needs: Copies, prepare: just("provision", harness.Named("other", "fromVolume", "data")), undo: removeOther(seed, true)},
		{name: "snapshot", needs: Copies, prepare: just("snapshot", "create", "data", "monday"), refusal: "exists", undo: removeSnapshot(true)},
		{
			name: "snapshot-mounted", needs: Copies, prepare: after(rewritten("mount", "m"), "snapshot", "create", "data", "monday"),
			content: seed, refusal: "exists", undo: removeSnapshot(true),
		},
		{
			name: "snapshot-rm", needs: Copies, prepare: after(func(d harness.Driver) { d.Text("snapshot", "create", "data", "monday") }, "snapshot", "rm", "monday"),
			refusal: "has no snapshot", undo: removeSnapshot(false),
		},
		{name: "rollback", needs: Rollbacks, prepare: after(changeAfterSnapshot, "snapshot", "rollback", "monday"), undo: checkRollback},
	}
}

func fillOther(d harness.Driver) {
	dir := d.Mount("other", harness.Named("other", "size", size))
	d.Write(dir, others)
	d.Unmount(dir)
}

func writeArchive(d harness.Driver) {
	d.WriteFile("tree/file", others)
	harness.Run(d.T, "tar", "-C", d.Path("tree"), "-cf", d.Path("other.tar"), ".")
}

func removeArchive(d harness.Driver, finished bool) {
	if _, err := os.Stat(d.Path("data.tar")); outcome(d, finished, true, err == nil) {
		require.Equal(d.T, seed, harness.Run(d.T, "tar", "-xOf", d.Path("data.tar"), "./file"))
		require.NoError(d.T, os.Remove(d.Path("data.tar")))
	}
}

func growOther(d harness.Driver) {
	fillOther(d)
	d.OK("expandvolume", other, "", "48Mi", size)
}

func otherFile(d harness.Driver, name string) string {
	return d.PoolPath("volumes", backends.Key(d.Pool, "other"), name)
}

// blankOther leaves the volume as a storage service hands one over.
func blankOther(d harness.Driver) {
	d.OK("provision", harness.Named("other", "size", size))
	harness.Run(d.T, "sh", "-ec", `fallocate --zero-range --length 16M "$0"; sed -i s/formatted/blank/ "$1"`, otherFile(d, "image"), otherFile(d, "volume.json"))
}

func damageOther(d harness.Driver) {
	fillOther(d)
	harness.Run(d.T, "debugfs", "-w", "-R", "ssv state 3", otherFile(d, "image"))
}

func fillXFS(d harness.Driver) {
	dir := d.Mount("other", xfs)
	d.Write(dir, others)
	d.Unmount(dir)
}

// outcome requires that a call which has finished has had its effect.
func outcome(d harness.Driver, finished, want, got bool) bool {
	if finished {
		require.Equal(d.T, want, got)
	}
	return got
}

func removeOther(content string, isMade bool) func(harness.Driver, bool) {
	return func(d harness.Driver, finished bool) {
		d.RequireNoLeftovers()
		if outcome(d, finished, isMade, slices.Contains(d.Names(), "other")) {
			require.Equal(d.T, content, d.Read(d.Mount("other", other)))
			d.Unmount(d.Path("other"))
			d.OK("delete", other)
		}
	}
}

func checkGrowth(d harness.Driver, finished bool) {
	d.RequireNoLeftovers()
	dir := d.Mount("other", other)
	if outcome(d, finished, true, d.Describe("other").Size == 48<<20) {
		harness.Run(d.T, "dd", "if=/dev/zero", "of="+dir+"/big", "bs=1M", "count=20")
	}
	require.Equal(d.T, others, d.Read(dir))
	d.Unmount(dir)
	d.OK("delete", other)
}

func checkXFSGrowth(d harness.Driver, finished bool) {
	if finished {
		harness.Run(d.T, "fallocate", "--length", "290M", d.Mount("other", other)+"/big")
		d.Unmount(d.Path("other"))
	}
	removeOther(others, true)(d, true)
}

// endPod does as the kubelet does. Until then an ephemeral volume is kept, in case its pod comes back.
func endPod(d harness.Driver, _ bool) { d.Unmount(d.Path("m")) }

func detach(attaches bool) func(harness.Driver, bool) {
	return func(d harness.Driver, finished bool) {
		if outcome(d, finished, attaches, *d.OK("isattached", data, "node").Attached) {
			require.FileExists(d.T, d.OK("waitforattach", "", data).Device)
			d.OK("detach", "data", "node")
		}
	}
}

func removeSnapshot(isMade bool) func(harness.Driver, bool) {
	return func(d harness.Driver, finished bool) {
		if outcome(d, finished, isMade, strings.Contains(d.Text("snapshot", "ls"), "monday")) {
			d.OK("provision", harness.Named("other", "fromSnapshot", "monday"))
			removeOther(seed, true)(d, true)
			d.Text("snapshot", "rm", "monday")
		}
	}
}

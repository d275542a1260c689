package kernel

import (
	"archive/tar"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

// gnuTar is how the manual says to unpack an export.
const gnuTar = "tar --numeric-owner --acls --xattrs --xattrs-include='*'"

// shell runs a script in the test's directory, in which "stowage" is the driver.
func (d driver) shell(script string) string {
	d.T.Helper()
	output, err := d.Under("/bin/bash", "-ec", `set -o pipefail; export PATH=/usr/sbin:/usr/bin:/bin LC_ALL=C.UTF-8; stowage() { "$0" "$@"; }; `+script).Command().CombinedOutput()
	require.NoError(d.T, err, "%s: %s", script, output)
	return string(output)
}

// requireTree also removes the volume.
func (d driver) requireTree(name string, want trees.Tree, forget func(*trees.Entry)) {
	d.T.Helper()
	want.RequireSame(d.T, d.Mount("m", named(name)), forget)
	d.Unmount(d.Path("m"))
	d.Text("rm", name)
}

// requireOnly fails if the pool has any other volume, even one that ls does not show.
func (d driver) requireOnly(names ...string) {
	d.T.Helper()
	require.Equal(d.T, names, d.Names())
	stored, _ := filepath.Glob(d.PoolPath("volumes", "*"))
	require.Len(d.T, stored, len(names))
	d.RequireNoLeftovers()
}

func (d driver) tree(seed, entries int) trees.Tree {
	require.NoError(d.T, os.Mkdir(d.Path("tree"), 0o755))
	trees.Grow(d.T, d.Path("tree"), seed, entries)
	return trees.Describe(d.T, d.Path("tree"))
}

func TestAnyTreeComesBackThroughExportAndImport(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs", "zstd")
	for round := range map[bool]int{true: 60, false: 3}[harness.Soaking()] {
		seed := 1000*harness.RandomSeed() + round
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			images, dirs := newDriver(t, imagePool), newLoneDriver(t, dirPool)
			file := images.Path([]string{"data.tar", "data.tar.gz", "data.tar.zst"}[round%3])
			dir := images.Mount("pod", named("data", "size", "64Mi", "fsType", []string{"ext4", "xfs"}[round%2]))
			trees.Grow(t, dir, seed, 160)
			want := trees.Describe(t, dir)
			require.Regexp(t, `copy of one instant\n"./socket": a tar cannot hold a socket.*\n$`, images.Text("export", "data", file))
			require.Contains(t, images.Text("import", "direct", dir), `"./socket"`)
			images.requireTree("direct", want, nil)
			images.Unmount(dir)

			images.shell("mkdir unpacked; " + gnuTar + " -C unpacked -xpf " + file)
			want.RequireSame(t, images.Path("unpacked"), nil)

			dirs.Text("import", "data", file)
			require.Contains(t, dirs.Text("export", "data", file), "the live volume")
			dirs.requireTree("data", want, nil)
			images.Text("import", "again", file, "--fs-type", []string{"xfs", "ext4"}[round%2])
			images.requireTree("again", want, nil)
			images.requireOnly("data")
		})
	}
}

func TestImportTakesWhatOtherTarsWrite(t *testing.T) {
	d := newDriver(t, dirPool)
	sandbox.Need(t, "bsdtar", "busybox", "zstd", "xz", "bzip2")
	d.tree(harness.RandomSeed(), 48)
	// The older formats cannot hold these, and GNU tar takes two names of a FIFO for two FIFOs.
	d.shell(`rm tree/socket; find tree \( -type b -o -type c -o -type p -links +1 \) -delete; cp -a tree old; find old -exec touch -h -d 2001-02-03 {} + -exec chown -h 7:8 {} +`)
	all, old := trees.Describe(t, d.Path("tree")), trees.Describe(t, d.Path("old"))
	noAttributes := func(e *trees.Entry) { e.Attributes = "" }
	for _, c := range []struct {
		pack   string
		want   trees.Tree
		forget func(*trees.Entry)
	}{
		{gnuTar + " --format=pax -S -C tree -c .", all, nil},
		{gnuTar + " --format=pax -S --sparse-version=0.0 -C tree -cz .", all, nil},
		{gnuTar + " --format=pax -S --sparse-version=0.1 -C tree -c --zstd .", all, nil},
		{"tar --acls --xattrs --format=pax -S -C old -c .", old, func(e *trees.Entry) { e.Attributes = aclsIn(e.Attributes) }},
		{"tar --format=gnu -S -V label -C old -cj .", old, noAttributes},
		{"tar --format=gnu -S -C old -c . | xz -0", old, noAttributes},
		{"bsdtar --format=pax -C old -czf - .", old, nil},
		{"bsdtar --format=pax -C old --zstd -cf - .", old, nil},
		{"busybox tar -C old -cf - .", old, func(e *trees.Entry) { e.Attributes, e.Extents = "", "" }},
	} {
		t.Log(c.pack)
		d.shell(c.pack + " | tee archive | stowage import piped - --size 64Mi; stowage import stored archive")
		d.requireTree("piped", c.want, c.forget)
		d.requireTree("stored", c.want, c.forget)
	}
	d.shell("stowage import data old; mkdir unpacked; stowage export data - | bsdtar --numeric-owner -C unpacked -xpf -")
	old.RequireSame(t, d.Path("unpacked"), func(e *trees.Entry) {
		if e.Attributes = ""; e.FirstName == "." { // bsdtar leaves the top as it is
			*e = trees.Entry{}
		}
	})
}

func aclsIn(attributes string) (acls string) {
	for _, attribute := range strings.Fields(attributes) {
		if strings.Contains(attribute, "posix_acl") {
			acls += attribute
		}
	}
	return acls
}

func (d driver) writeTar(headers ...tar.Header) string {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range headers {
		require.NoError(d.T, w.WriteHeader(&h))
		_, err := w.Write(bytes.Repeat([]byte("x"), int(h.Size)))
		require.NoError(d.T, err)
	}
	require.NoError(d.T, w.Close())
	return d.WriteFile("made.tar", archive.String())
}

func (d driver) importFails(code string, args ...string) string {
	d.T.Helper()
	message := d.Fails(code, append([]string{"import", "-o", "json"}, args...)...)
	d.requireOnly()
	return message
}

func TestNoEntryLeavesTheVolume(t *testing.T) {
	d := newDriver(t, dirPool)
	victim := d.WriteFile("outside/victim", "precious")
	before := trees.Describe(t, d.Path("outside"))
	door := tar.Header{Name: "door", Typeflag: tar.TypeSymlink, Linkname: d.Path("outside")}
	for problem, headers := range map[string][]tar.Header{
		`has ".."`:         {{Name: "a/../../../../../outside/victim", Size: 1}},
		"could lead out":   {{Name: "a", Typeflag: tar.TypeLink, Linkname: "../../../../outside/victim"}},
		"leads through":    {door, {Name: "door/victim", Size: 1}},
		"hard link to":     {door, {Name: "a", Typeflag: tar.TypeLink, Linkname: "door/victim"}},
		"no earlier file":  {{Name: "a", Typeflag: tar.TypeLink, Linkname: victim}},
		"must be a dir":    {{Name: ".", Typeflag: tar.TypeSymlink, Linkname: d.Path("outside")}},
		"in the way":       {{Name: "a/b"}, {Name: "a", Typeflag: tar.TypeSymlink, Linkname: d.Path("outside")}},
		"1000 directories": {{Name: strings.Repeat("d/", 1001) + "file"}},
		"no such owner":    {{Name: "a", Uid: 1 << 32}},
		"does not know":    {{Name: "a", PAXRecords: map[string]string{"SCHILY.acl.access": "user:no-such-user:rwx"}}},
	} {
		require.Contains(t, d.importFails("Invalid", "data", d.writeTar(headers...)), problem)
	}

	// These replace the link, and an absolute path starts at the volume's top.
	d.Text("import", "data", d.writeTar(
		door, tar.Header{Name: "door/", Mode: 0o777, Uid: 5}, tar.Header{Name: "door/victim", Size: 1},
		tar.Header{Name: "file", Typeflag: tar.TypeSymlink, Linkname: victim}, tar.Header{Name: "file", Size: 2}, tar.Header{Name: victim, Size: 3}))
	dir := d.Mount("m", named("data"))
	require.Equal(t, "xxxxxx", run(t, "cat", dir+"/door/victim", dir+"/file", dir+victim))
	d.Unmount(dir)
	before.RequireSame(t, d.Path("outside"), nil)
}

func TestACutOffOrDamagedArchiveLeavesNoVolume(t *testing.T) {
	d := newDriver(t, dirPool)
	d.shell(`mkdir tree; echo one >tree/a; echo two | dd of=tree/b bs=1M seek=1; stowage import data tree
		for name in tar tar.gz tar.zst; do stowage export data whole.$name; done; stowage rm data; xz -k whole.tar; bzip2 -k whole.tar`)
	refused := func(content []byte) string {
		require.NoError(t, os.WriteFile(d.Path("bad"), content, 0o600))
		d.importFails("Invalid", "data", "bad")
		return d.importFails("Invalid", "data", "bad", "--size", "8Mi")
	}
	read := func(name string) []byte { return []byte(run(t, "cat", d.Path(name))) }
	whole := read("whole.tar")
	for length := 512; length < len(whole); length += 512 {
		require.Contains(t, refused(whole[:length]), "cut off", length)
	}
	require.Contains(t, refused(whole[:len(whole)-1]), "cut off")
	require.Contains(t, refused(nil), "empty")
	require.Contains(t, refused(bytes.Repeat([]byte("text"), 1000)), "not a tar")
	require.Contains(t, refused(append(whole, whole...)), "after its end marker")
	for _, name := range []string{"whole.tar.gz", "whole.tar.zst", "whole.tar.xz", "whole.tar.bz2"} {
		compressed := read(name)
		refused(compressed[:len(compressed)-2])
		compressed[len(compressed)-3] ^= 0xff
		refused(compressed)
	}
}

func TestImportPicksASizeThatFitsAndRefusesOneThatDoesNot(t *testing.T) {
	d := newDriver(t, imagePool)
	d.shell(`mkdir tree; head -c 20M /dev/urandom >tree/large; cd tree; seq 9000 | xargs touch; tar -czf ../tree.tgz .`)
	require.Contains(t, d.importFails("NoSpace", "data", "tree.tgz", "--size", "16Mi"), "larger --size")
	for _, source := range []string{"tree", "tree.tgz", "- <tree.tgz"} {
		require.Contains(t, d.shell("stowage import data "+source+"; stowage rm data"), "20Mi in 9002 entries")
	}
	require.Contains(t, d.shell("! cat tree.tgz | stowage import data -"), "--size 10Gi")
}

func TestHugeHolesManyHolesAndDeepPathsAreKept(t *testing.T) {
	d := newDriver(t, dirPool)
	// A disk is slow to map and free so many extents.
	d.mountTmpfs(d.Root, "size=512m")
	d.mountTmpfs(d.Path("tree"), "size=512m")
	deep := strings.Repeat("directory/", 250)
	d.shell(`cd tree; echo end | dd of=huge bs=1M seek=4M; for n in 1 2 3 4; do mkdir -p ` + deep + `; cd -P ` + deep + `; done; echo bottom >file; ln file link`)
	f, err := os.Create(d.Path("tree", "sieve"))
	require.NoError(t, err)
	for n := range int64(25_100) {
		_, err := f.WriteAt([]byte{1}, n*16384-n%2*8192)
		require.NoError(t, err)
	}
	require.NoError(t, f.Close())
	require.Contains(t, d.Text("import", "data", "tree"), "more than 25000 holes")
	dir := d.Mount("m", named("data"))
	require.EqualValues(t, 4096, allocated(t, dir+"/huge"))
	require.Less(t, allocated(t, dir+"/sieve"), 2*allocated(t, d.Path("tree", "sieve")))
	require.Equal(t, "end\n2 1001\n", d.shell(`cmp tree/sieve m/sieve; dd if=m/huge bs=1M skip=4M status=none; find m -name link -printf '%n %d\n'`))

	d.shell(`cd m; for n in 1 2 3 4; do cd -P ` + deep + `; done; mkdir deeper`)
	require.NoError(t, os.Remove(dir+"/sieve"))
	require.Contains(t, d.Fails("Invalid", "export", "data", "deep.tar", "-o", "json"), "1000 directories")
	require.NoFileExists(t, d.Path("deep.tar"))
	d.Unmount(dir)
	d.requireOnly("data")
}

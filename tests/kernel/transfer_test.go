package kernel

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/copies"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

var dataVolume = copies.Job{Volume: "data"}

func newCopy(more ...string) copies.Job {
	options := map[string]string{"name": "copy", "size": "96Mi"}
	for i := 0; i < len(more); i += 2 {
		options[more[i]] = more[i+1]
	}
	return copies.Job{Options: options}
}

// copyTo begins to make the volume "copy".
func (d driver) copyTo(to driver, source copies.Job, options ...string) copies.Copy {
	return copies.Piped(d.T, d.Command("send"), to.Command("receive"), source, newCopy(options...), nil)
}

// settle lets the files' change times grow old enough for the sender to rely on them.
func settle() { time.Sleep(50 * time.Millisecond) }

func TestAnyTreeIsCopiedThoughItChangesBetweenThePasses(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs")
	for round := range map[bool]int{true: 120, false: 6}[harness.Soaking()] {
		seed := 1000*harness.RandomSeed() + round
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			from, to := newDriver(t, imagePool), newLoneDriver(t, []string{imagePool, imagePool, dirPool}[round%3])
			source, dir := dataVolume, from.Path("pod")
			if round%4 == 3 {
				source = copies.Job{Dir: from.mountTmpfs(dir, "")}
			} else {
				from.Mount("pod", named("data", "size", "96Mi", "fsType", []string{"ext4", "xfs"}[round%2]))
			}
			trees.Grow(t, dir, seed, 120)
			trees.Change(t, dir, -seed, 36)
			settle()
			c := from.copyTo(to, source, [][]string{{"fsType", "xfs"}, {"fsType", "ext4"}, nil}[round%3]...)
			if round%2 == 0 {
				trees.Change(t, dir, seed+500, 24) // during the first pass
			}
			c.AwaitFirstPass()
			require.Empty(t, to.Names())
			trees.Change(t, dir, seed, 72)
			want := trees.Describe(t, dir)
			if source.Dir == "" {
				from.Unmount(dir)
			}
			require.Equal(t, []string{`"./socket": it is a socket, and is left out`}, c.Complete().Notes)
			to.requireTree("copy", want, nil)
			to.requireOnly()
		})
	}
}

func TestTheLastPassSendsOnlyWhatChanged(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		dir := d.Mount("pod", named("data", "size", "64Mi"))
		d.shell(`cd pod; mkdir old; for f in same edited log old/a old/b gone; do head -c 4M /dev/urandom >$f; done; ln same link
			for n in $(seq 200); do head -c 3000 /dev/urandom >small$n; done`)
		settle()
		c := d.copyTo(d, dataVolume, "size", "36Mi") // with no room for the new file unless the old one goes first
		c.AwaitFirstPass()
		d.shell(`cd pod; touch -r edited ../then; head -c 8K /dev/urandom | dd of=edited bs=4K seek=100 conv=notrunc; touch -r ../then edited
			mv old new; mv log log.1; echo -n 12345 >log; rm gone; head -c 4M /dev/urandom >added; chmod 600 same; touch -a small*`)
		want := trees.Describe(t, dir)
		d.Unmount(dir)
		sent := c.Complete()
		require.EqualValues(t, 6*4*mebibyte+200*3000, sent.Bytes)
		require.EqualValues(t, 4*mebibyte+8192+5, sent.ChangedBytes)
		d.requireTree("copy", want, nil)
		d.requireOnly("data")
	})
}

// A page that is dirty already takes further writes with no fault, and so with no change to any of its file's times.
func TestWritesThroughAnOldMappingAreCopied(t *testing.T) {
	for _, filesystem := range []string{"ext4", "xfs", "tmpfs"} {
		t.Run(filesystem, func(t *testing.T) {
			d, to := newLoneDriver(t, imagePool), newLoneDriver(t, imagePool) // another test's sync would clean the page
			dir := d.Path("pod")
			if filesystem == "tmpfs" {
				d.mountTmpfs(dir, "")
			} else {
				defer d.Unmount(d.Mount("pod", named("data", "size", "32Mi", "fsType", filesystem)))
			}
			d.shell("head -c 1M /dev/urandom >pod/file")
			fd, err := unix.Open(dir+"/file", unix.O_RDWR|unix.O_CLOEXEC, 0)
			require.NoError(t, err)
			mapped, err := unix.Mmap(fd, 0, mebibyte, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			require.NoError(t, err)
			require.NoError(t, unix.Close(fd))
			mapped[5000]++
			settle()

			c := d.copyTo(to, copies.Job{Dir: dir})
			c.AwaitFirstPass()
			mapped[5000]++
			require.NoError(t, unix.Munmap(mapped))
			require.EqualValues(t, 4096, c.Complete().ChangedBytes)
			to.requireTree("copy", trees.Describe(t, dir), nil)
		})
	}
}

func TestTheLastPassWaitsForThePodsUnmount(t *testing.T) {
	d := newDriver(t, imagePool)
	dir := d.Mount("pod", named("data", "size", "16Mi"))
	impatient := driver{d.With("STOWAGE_POOL=" + d.WriteFile("brief.yaml", "name: local\ntimeout: 3s\n"+imagePool))}
	sent, _ := impatient.copyTo(d, dataVolume).Finish()
	require.Contains(t, sent.Code+sent.Message, `InUsevolume "data" is mounted at `+dir)
	require.Equal(t, []string{"data"}, d.Names())

	c := d.copyTo(d, dataVolume, "kubernetes.io/claim", "shop/orders", "namespace", "shop")
	c.AwaitFirstPass()
	c.Stop()
	time.Sleep(300 * time.Millisecond)
	d.Write(dir, "the last word")
	d.Unmount(dir)
	sent, received := c.Finish()
	require.EqualValues(t, 96*mebibyte, received.Volume.Size, "%+v %+v", sent, received)
	require.Equal(t, "shop/orders", d.Describe("copy").Claim)
	require.Equal(t, "the last word", d.Read(d.Mount("m", fromPod("shop", "copy"))))
	d.Unmount(d.Path("m"))
}

func TestASourceThatIsStillWrittenToIsRefused(t *testing.T) {
	d, to := newDriver(t, imagePool), newLoneDriver(t, dirPool)
	dir := d.Mount("pod", named("data", "size", "16Mi"))
	defer d.Unmount(dir)
	for _, step := range []string{"sent-names", "sent-changes"} {
		d.Write(dir, "before")
		c := driver{d.WithFault("stop:" + step)}.copyTo(to, copies.Job{Dir: dir})
		c.AwaitFirstPass()
		c.Stop()
		harness.AwaitStopped(t, c.Sender.Process.Pid)
		d.shell("touch -r pod/file then; echo -n behind | dd of=pod/file conv=notrunc; touch -r then pod/file")
		require.NoError(t, c.Sender.Process.Signal(unix.SIGCONT))
		sent, _ := c.Finish()
		require.Contains(t, sent.Message, "changed during the last pass")
		to.requireOnly()
	}

	writer := d.Under("/bin/sh", "-c", "exec 3>>pod/file; touch opened; exec sleep 600").Command()
	require.NoError(t, writer.Start())
	defer func() { _, _ = writer.Process.Kill(), writer.Wait() }()
	awaitFile(t, d.Path("opened"))
	sent, _ := d.copyTo(to, copies.Job{Dir: dir}).Finish()
	require.Contains(t, sent.Message, `"./file": a process on the node still has it open for writing`)
	to.requireOnly()
}

func TestACopyThatDiffersFromItsSourceIsGivenUp(t *testing.T) {
	d := newDriver(t, dirPool)
	d.shell("mkdir tree; cd tree; echo precious >small; head -c 1M /dev/urandom >large; cp -p small twin")
	for harm, complaint := range map[string]string{
		"echo vicious! | dd of=small conv=notrunc; touch -r twin small":                                `"./small": the copy differs`,
		"echo vicious! | dd of=large seek=9 conv=notrunc; touch -r " + d.Path("tree/large") + " large": `"./large": the copy differs`,
		"chown 1 large": `"./large": the copy differs`,
		"rm twin; ln small twin; touch -r " + d.Path("tree") + " .": "other hard links",
		"touch extra; touch -r " + d.Path("tree") + " .":            "further files",
	} {
		c := d.copyTo(driver{d.WithFault("stop:received-changes")}, copies.Job{Dir: d.Path("tree")})
		c.AwaitFirstPass()
		c.Stop()
		harness.AwaitStopped(t, c.Receiver.Process.Pid)
		dirs, _ := filepath.Glob(d.PoolPath("jobs", "*", "files"))
		require.Len(t, dirs, 1)
		d.shell("cd " + dirs[0] + "; " + harm)
		require.NoError(t, c.Receiver.Process.Signal(unix.SIGCONT))
		sent, _ := c.Finish()
		require.Contains(t, sent.Message, complaint, harm)
		d.requireOnly()
	}
}

func TestASourceThatCannotBeCopiedIsNamed(t *testing.T) {
	d := newDriver(t, dirPool)
	require.NoError(t, os.MkdirAll(d.Root, 0o755))
	for complaint, source := range map[string]copies.Job{
		"NotFound this node has no directory": {Dir: d.Path("missing")},
		"NotFound pool .* has no volume":      dataVolume,
		"Invalid .* is not a directory":       {Dir: d.Path("pool.yaml")},
		"Invalid .* is not a full path":       {Dir: "tree"},
		"Invalid .* holds the pool":           {Dir: d.Root},
	} {
		sent, received := d.copyTo(d, source).Finish()
		require.Regexp(t, complaint, sent.Code+" "+sent.Message)
		require.True(t, received.IsCutOff)
		d.requireOnly()
	}
}

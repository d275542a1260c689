package kernel

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/copies"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestADamagedStreamLeavesNoVolume(t *testing.T) {
	from, to := newDriver(t, dirPool), newLoneDriver(t, dirPool)
	from.seedLarge()
	for name, harm := range map[string]func(frame []byte) []byte{
		"a bit of the data":   func(frame []byte) []byte { frame[len(frame)/2] ^= 1; return frame },
		"a bit of the length": func(frame []byte) []byte { frame[2] ^= 1; return frame },
		"bytes lost":          func(frame []byte) []byte { return frame[:len(frame)-100] },
		"a frame lost":        func([]byte) []byte { return nil },
		"a frame repeated":    func(frame []byte) []byte { return bytes.Repeat(frame, 2) },
	} {
		count := 0
		_, received := copies.Piped(t, from.Command("send"), to.Command("receive"), dataVolume, newCopy(), func(frame []byte) []byte {
			if count++; count == 5 {
				return harm(frame)
			}
			return frame
		}).Finish()
		require.Regexp(t, "damaged|cut off before its end", received.Message, name)
		from.requireOnly("data")
		to.requireOnly()
	}

	newer := from.Command("send")
	newer.Stdin = bytes.NewReader(copies.Message{Version: 2, Step: "start"}.Encode())
	said, _ := newer.CombinedOutput()
	require.Contains(t, string(said), "use one release")
}

func TestAFullDestinationLeavesNoVolume(t *testing.T) {
	d := newDriver(t, imagePool)
	d.shell("mkdir tree; head -c 2M /dev/urandom >tree/file")
	source := copies.Job{Dir: d.Path("tree")}
	requireFull := func(c copies.Copy) {
		sent, received := c.Finish()
		require.Contains(t, received.Code+" "+received.Message, "NoSpace the files do not fit")
		require.True(t, sent.IsCutOff, "%+v", sent)
		d.requireOnly()
	}
	c := d.copyTo(d, source, "size", "16Mi")
	c.AwaitFirstPass()
	d.shell("head -c 20M /dev/urandom >>tree/file")
	c.Stop()
	requireFull(c)
	requireFull(d.copyTo(d, source, "size", "16Mi"))
}

func TestAKilledCopyLeavesNoVolumeAndStartsAgain(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.seedLarge()
		for _, step := range []string{"readable", "sent-all", "sent-names", "sent-changes", "verified"} {
			sent, received := driver{d.WithFault("kill:" + step)}.copyTo(d, dataVolume).Finish()
			require.NotContains(t, []string{"done", "failed"}, sent.Step, step)
			require.True(t, received.IsCutOff, "%s: %+v", step, received)
			require.Equal(t, []string{"data"}, d.Names(), step)
		}
		for _, step := range []string{"received-all", "pruned", "received-changes", "filled"} {
			_, received := d.copyTo(driver{d.WithFault("kill:" + step)}, dataVolume).Finish()
			require.Empty(t, received.Step, step)
			require.Equal(t, []string{"data"}, d.Names(), step)
			d.Fails("InUse", "mount", d.Path("m"), named("copy"))
		}
		c := d.copyTo(d, dataVolume)
		c.AwaitFirstPass()
		c.Complete()
		require.Equal(t, "precious", d.Read(d.Mount("m", named("copy"))))
		d.Unmount(d.Path("m"))

		_, received := d.copyTo(d, dataVolume).Finish()
		require.Equal(t, "Conflict", received.Code)
		d.requireOnly("copy", "data")
	})
}

func TestACopyEndsWhenItIsAbandonedAndTheNextWaitsForThat(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedLarge()
	for _, abandon := range []func(copies.Copy) error{
		func(c copies.Copy) error { return c.Sender.In.Close() },
		func(c copies.Copy) error { return c.Receiver.In.Close() },
		func(c copies.Copy) error { return c.Sender.Process.Signal(unix.SIGTERM) },
		func(c copies.Copy) error { return c.Receiver.Process.Signal(unix.SIGTERM) },
	} {
		c := d.copyTo(d, dataVolume)
		c.AwaitFirstPass()
		require.NoError(t, abandon(c))
		sent, received := c.Finish()
		require.True(t, sent.IsCutOff && received.IsCutOff, "%+v %+v", sent, received)
		d.requireOnly("data")
	}

	old := d.copyTo(driver{d.WithFault("stop:received-all")}, dataVolume)
	harness.AwaitStopped(t, old.Receiver.Process.Pid)
	require.NoError(t, old.Sender.In.Close())
	next := d.copyTo(d, dataVolume)
	time.Sleep(time.Second)
	require.NoError(t, old.Receiver.Process.Signal(unix.SIGCONT))
	next.AwaitFirstPass()
	old.Finish()
	next.Complete()
	d.requireOnly("copy", "data")
}

func TestASourceWhoseDiskGoesIsNotTakenForEmpty(t *testing.T) {
	d := newDriver(t, dirPool)
	d.Seed()
	dir := d.Mount("disk", named("data"))
	c := d.copyTo(d, copies.Job{Dir: dir})
	c.AwaitFirstPass()
	d.Unmount(dir)
	require.DirExists(t, dir)
	c.Stop()
	sent, _ := c.Finish()
	require.Contains(t, sent.Message, "its disk unmounted")
	d.requireOnly("data")
}

func TestAnAttributeThatCannotBeKeptFailsTheFirstPass(t *testing.T) {
	d := newDriver(t, dirPool)
	sandbox.Need(t, "strace")
	noAttributes := driver{d.Under("strace", "-f", "-o/dev/null", "-etrace=fsetxattr", "-einject=fsetxattr:error=EOPNOTSUPP")}
	require.NoError(t, unix.Setxattr(d.WriteFile("tree/file", "precious"), "user.note", []byte("mine"), 0))
	c := d.copyTo(noAttributes, copies.Job{Dir: d.Path("tree")})
	require.Contains(t, c.Receiver.Finish().Message, `"./file": the new volume's filesystem cannot keep its attribute "user.note"`)
	c.Sender.Finish()
	d.requireOnly()
}

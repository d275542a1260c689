package kernel

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestABackupThatLacksAFileIsNone(t *testing.T) {
	t.Parallel()
	v := newVault(t)
	d := v.driver(t, "local", dirPool, "")
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.Write(dir, "precious")
	d.shell(`cd m; for i in {1..20}; do name=$(printf %0250d $i); mkdir $name; cd $name; done; touch out-of-reach`)
	require.Contains(t, d.Fails("Internal", "backup", "create", "data", "-o", "json"), "could not read every file")
	d.Fails("NotFound", "backup", "restore", "copy", "--from", "data", "-o", "json")
	require.Contains(t, d.Text("backup", "prune"), "0 unfinished", "it is all that there is of the volume")

	d.shell("rm -r m/0*")
	whole := d.backUp("data")
	require.Contains(t, d.Text("backup", "prune"), "removed 0 backups and 1 unfinished")
	require.Equal(t, []string{whole.ID}, d.backupIDs())
	d.Unmount(dir)

	// Without its record the backup would look unfinished.
	damaged, _ := filepath.Glob(v.repository() + "/snapshots/*")
	require.Len(t, damaged, 2)
	d.shell(fmt.Sprintf("echo damage | tee %s/snapshots/%064d", v.repository(), 0))
	require.Contains(t, d.Fails("Unavailable", "backup", "prune", "-o", "json"), "cannot be read")
}

func TestAListThatResticHasNotFinishedPrintingIsNotTrusted(t *testing.T) {
	t.Parallel()
	d := newVault(t).driver(t, "local", dirPool, "")
	d.Seed()
	d.backUp("data")
	// What arrives in time is valid JSON, and says that there are no backups.
	late := d.withRestic(`[ $1 = snapshots ] || exec $REAL "$@"; echo '[]'; /bin/sleep 10 &`)
	require.Contains(t, late.Fails("Unavailable", "backup", "ls", "-o", "json"), "not all of its output")
}

func TestResticEndsWithItsCallerAndItsLockBlocksNobody(t *testing.T) {
	t.Parallel()
	v := newVault(t)
	d := v.driver(t, "local", imagePool, "keep: {last: 1}")
	d.seedLarge()
	slow := d.withRestic(`[ $1 != backup ] || { echo $$ >` + d.Path("pid") + `; set -- "$@" --limit-upload=8; }; exec $REAL "$@"`)
	locks := func() []string { found, _ := filepath.Glob(v.repository() + "/locks/[0-9a-f]*[0-9a-f]"); return found }
	for _, signal := range []unix.Signal{unix.SIGINT, unix.SIGKILL} {
		cmd := slow.Command("backup", "create", "data")
		require.NoError(t, cmd.Start())
		harness.Await(t, func() error { return exec.Command("sh", "-c", "ls "+v.repository()+"/data/*/*").Run() })
		d.RequireSeed() // no pod waits for it
		require.NoError(t, cmd.Process.Signal(signal))
		require.Error(t, cmd.Wait())
		harness.Await(t, func() error { return exec.Command("sh", "-c", "! test -e /proc/$(cat $0)", d.Path("pid")).Run() })
		if signal == unix.SIGINT {
			d.requireOnly("data")
			d.shell("rm -f " + v.repository() + "/data/*/*")
		}
	}
	require.NotEmpty(t, locks())
	d.backUp("data")
	d.backUp("data")
	require.Contains(t, d.Text("backup", "prune"), "removed 1 backups")
	require.Empty(t, locks())
	d.requireOnly("data")
}

func TestALockFromBeforeARebootGetsNoOtherProcessSignalled(t *testing.T) {
	t.Parallel()
	v := newVault(t)
	d := v.driver(t, "local", dirPool+"timeout: 3s\n", "keep: {last: 1}")
	d.Seed()
	d.backUp("data")
	d.backUp("data")

	// The lock is a real one, of a killed restic whose number another program now has.
	heir := exec.Command("sleep", "1000")
	require.NoError(t, heir.Start())
	killed := exec.Command(resticProgram, "--no-cache", "-r", v.repository(), "-p", string(v)+"/password", "backup", "--stdin")
	_, err := killed.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, killed.Start())
	harness.Await(t, func() error {
		return exec.Command("sh", "-c", "ls "+v.repository()+"/locks | grep -x '[0-9a-f]*'").Run()
	})
	require.NoError(t, killed.Process.Kill())
	require.Error(t, killed.Wait())
	renumbered := d.withRestic(fmt.Sprintf(`echo $1 >>%s; [ $1 != cat ] && exec $REAL "$@"; $REAL "$@" | sed 's/"pid": *[0-9]*/"pid": %d/'`, d.Path("commands"), heir.Process.Pid))
	require.Contains(t, renumbered.Fails("InUse", "backup", "prune", "-o", "json"), "locked")
	require.NotContains(t, d.shell("cat commands"), "unlock")

	require.NoError(t, heir.Process.Kill())
	require.Error(t, heir.Wait())
	require.Contains(t, renumbered.Text("backup", "prune"), "removed 1 backups")
}

func TestARepositoryIsMadeOnlyWhereThereHasNeverBeenOne(t *testing.T) {
	t.Parallel()
	v := newVault(t)
	d := v.driver(t, "local", dirPool, "")
	d.Fails("NotFound", "backup", "create", "data", "-o", "json")
	d.Seed()
	d.Fails("NotFound", "backup", "ls", "-o", "json")
	require.Contains(t, d.Fails("Unavailable", "backup", "create", "data", "--scheduled", "-o", "json"), "by hand")
	require.NoDirExists(t, v.repository())
	d.backUp("data")
	d.Text("backup", "create", "data", "--scheduled")

	d.shell("echo wrong >" + string(v) + "/password")
	d.Fails("Denied", "backup", "create", "data", "-o", "json")
	require.NoError(t, os.Rename(v.repository(), d.Path("unmounted")))
	require.Contains(t, d.Fails("Unavailable", "backup", "create", "data", "-o", "json"), "is gone")
	require.NoDirExists(t, v.repository())
}

func TestBackupSecretsStayOutOfArgumentsAndMessages(t *testing.T) {
	d := newDriver(t, dirPool+"timeout: 5s\nbackup: {repository: 'rest:http://me:sesame@127.0.0.1:1/', passwordFile: word, envFile: env}\n")
	sandbox.Need(t, resticProgram)
	d.Seed()
	require.Subset(t, d.withRestic("echo restic 0.14.0").Doctor(), []string{"fault backup"})
	require.Contains(t, d.withRestic("echo restic 0.14.0").Fails("Unavailable", "backup", "ls", "-o", "json"), "0.18 or later")
	d = d.withRestic(`echo "$@" >>` + d.Path("arguments") + `; [ $1 = version ] || echo "$RESTIC_REPOSITORY $A_KEY" >&2; exec $REAL "$@"`)
	require.Contains(t, d.Doctor(), "fault backup")
	require.Contains(t, d.Fails("Unavailable", "backup", "ls", "-o", "json"), "backup.passwordFile")

	d.WriteFile("root/local/credentials/word", "sesame1")
	d.WriteFile("root/local/credentials/env", "A_KEY=sesame2")
	require.NotContains(t, d.Doctor(), "fault backup")
	message := d.Fails("Unavailable", "backup", "create", "data", "-o", "json")
	require.Regexp(t, `me:\[secret\]@\S+ \[secret\].*connection refused`, message)
	arguments := d.shell("cat arguments")
	require.NotContains(t, arguments, "init")
	require.NotContains(t, message+arguments+d.shell("cat root/local/*.log"), "sesame")
}

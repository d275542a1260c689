package kernel

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/manual"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

var resticProgram = harness.Tool("backup/bin/restic")

// vault is a directory with a password, and room for a repository.
type vault string

func newVault(t *testing.T) vault {
	sandbox.Need(t, resticProgram)
	dir := sandbox.Dir(t)
	require.NoError(t, os.WriteFile(dir+"/password", []byte("open sesame\n"), 0o600))
	return vault(dir)
}

func (v vault) repository() string { return string(v) + "/repository" }

// driver has a pool that uses the vault, with more keys under backup.
func (v vault) driver(t *testing.T, name, poolText, more string) driver {
	d := harness.NewNamedDriver(t, name, fmt.Sprintf("%sbackup: {repository: %s, passwordFile: %s/password, %s}\n", poolText, v.repository(), v, more))
	return driver{d.With("PATH=" + filepath.Dir(resticProgram))}
}

func (v vault) restic(t *testing.T, args ...string) string {
	return harness.Run(t, append([]string{resticProgram, "--no-cache", "-r", v.repository(), "-p", string(v) + "/password"}, args...)...)
}

// withRestic puts a shell script in its place. In it, $REAL is restic.
func (d driver) withRestic(script string) driver {
	return driver{d.With("PATH=" + filepath.Dir(d.WriteFile("tools/restic", "#!/bin/sh\nREAL="+resticProgram+"\n"+script+"\n")))}
}

type backup struct {
	ID, Volume       string
	Live             bool
	FilesRead, Added int
}

func (d driver) backUp(name string) (b backup) {
	d.T.Helper()
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("backup", "create", name, "-o", "json")), &b))
	return b
}

func (d driver) backupIDs() (ids []string) {
	d.T.Helper()
	var all []backup
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("backup", "ls", "-o", "json")), &all))
	for _, b := range all {
		ids = append(ids, b.ID)
	}
	return ids
}

func TestAnyTreeComesBackThroughBackupAndRestore(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs")
	for round := range map[bool]int{true: 30, false: 1}[harness.Soaking()] {
		seed := 1000*harness.RandomSeed() + round
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			v, filesystems := newVault(t), []string{"xfs", "ext4", "xfs"}[round%2:]
			images, dirs := v.driver(t, "images", imagePool, ""), v.driver(t, "dirs", dirPool, "")
			dir := images.Mount("pod", named("data", "size", "128Mi", "fsType", filesystems[0]))
			images.shell("head -c 3M /dev/zero >pod/zeroes") // which are not holes
			trees.Grow(t, dir, seed, 160)
			want := trees.Describe(t, dir)
			require.Regexp(t, `copy of one instant\n"./socket": a backup cannot hold a socket.*\n$`, images.Text("backup", "create", "data"))

			images.Unmount(dir)

			v.restic(t, "restore", "latest", "--exclude-xattr=trusted.SGI_*", "--target", images.Path("plain"))
			plain := trees.Describe(t, images.Path("plain"))
			plain["."] = want["."]
			require.Len(t, plain, len(want))
			for path, entry := range want {
				entry.Extents, entry.FirstName = plain[path].Extents, plain[path].FirstName
				require.Equal(t, entry, plain[path], "%q", path)
			}

			dirs.Text("backup", "restore", "data")
			live := dirs.backUp("data")
			require.True(t, live.Live)
			dirs.requireTree("data", want, nil)
			images.Text("backup", "restore", "again", "--from", "data", "--id", live.ID[:8], "--fs-type", filesystems[1])
			images.requireTree("again", want, nil)
			images.requireOnly("data")
		})
	}
}

func TestABackupReadsOnlyWhatHasChanged(t *testing.T) {
	t.Parallel()
	d := newVault(t).driver(t, "local", imagePool, "")
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.Write(dir, "earlier")
	d.shell("mkdir -p m/a/b; head -c 1M /dev/urandom >m/a/b/big")
	require.Equal(t, 2, d.backUp("data").FilesRead)

	d.Mount("other", named("other", "size", "8Mi")) // it takes the device that the clone had
	again := d.backUp("data")
	require.Equal(t, backup{ID: again.ID, Volume: "data"}, again, "no file is read, and nothing is added")

	d.shell("touch -r m/file stamp; echo -n changed >m/file; touch -r stamp m/file")
	require.Equal(t, 1, d.backUp("data").FilesRead, "though its size and time are as they were")
	d.Unmount(dir, d.Path("other"))

	d.Argv = []string{harness.Program("stowage-lite")}
	require.Contains(t, d.Fails("Invalid", "backup", "ls", "-o", "json"), "lite build")
}

func TestAWriteThroughAMemoryMapIsInTheBackupOfTheStoppedVolume(t *testing.T) {
	d := newVault(t).driver(t, "local", dirPool, "")
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.Write(dir, "empty")
	file, err := os.OpenFile(dir+"/file", os.O_RDWR, 0)
	require.NoError(t, err)
	page, err := unix.Mmap(int(file.Fd()), 0, len("empty"), unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, errors.Join(err, file.Close()))
	copy(page, "first")
	d.backUp("data")
	copy(page, "later") // the page is dirty already, so no time changes
	require.NoError(t, unix.Munmap(page))
	d.Unmount(dir)

	require.Equal(t, 1, d.backUp("data").FilesRead)
	require.Zero(t, d.backUp("data").FilesRead)
	d.Text("backup", "restore", "copy", "--from", "data")
	dir = d.Mount("m", named("copy"))
	require.Equal(t, "later", d.Read(dir))
	d.Unmount(dir)
}

func TestRetentionKeepsAGoneVolumesLastBackupAndOtherPeoplesSnapshots(t *testing.T) {
	t.Parallel()
	v := newVault(t)
	d := v.driver(t, "local", dirPool, "keep: {last: 1}")
	d.Seed()
	d.backUp("data")
	last := d.backUp("data")
	v.restic(t, "backup", "--tag=stowage,volume=data,pool=local", "--time=2001-02-03 04:05:06", string(v)+"/password")

	d.Text("rm", "data")
	d.OK("provision", named("data", "size", "16Mi"))
	empty := d.backUp("data")
	require.Contains(t, d.Text("backup", "prune"), "removed 1 backups and 0 unfinished ones; 2 stay")
	require.Equal(t, []string{last.ID, empty.ID}, d.backupIDs())
	require.Contains(t, v.restic(t, "snapshots"), "2001-02-03")

	d.Fails("Conflict", "backup", "restore", "data", "-o", "json")
	d.Text("backup", "restore", "nothing", "--from", "data")
	require.Empty(t, d.Read(d.Mount("m", named("nothing"))))
	d.Unmount(d.Path("m"))
	d.Text("rm", "data")
	d.Text("backup", "restore", "data", "--id", last.ID)
	d.RequireSeed()
}

func TestARestoredVolumeStaysInItsNamespace(t *testing.T) {
	t.Parallel()
	d := newVault(t).driver(t, "local", imagePool, "")
	dir := d.Mount("m", fromPod("shop", "state", "size", "16Mi"))
	d.Write(dir, "precious")
	d.shell("head -c 6M /dev/urandom >m/big")
	d.Unmount(dir)
	b := d.backUp("shop/state")
	d.Text("rm", "shop/state")

	d.Fails("NotFound", "backup", "restore", "bank/state", "--id", b.ID, "-o", "json")
	d.Fails("Invalid", "backup", "restore", "shop/state", "--id", "", "-o", "json")
	require.Contains(t, d.Fails("NoSpace", "backup", "restore", "shop/state", "--size", "4Mi", "-o", "json"), "larger --size")
	d.KillAt("restored", "backup", "restore", "shop/state")
	require.Empty(t, d.Names())
	d.Text("backup", "restore", "shop/state")
	d.Text("backup", "restore", "plain", "--from", "shop/state")
	d.Fails("Denied", "mount", dir, fromPod("bank", "plain"))
	for _, options := range []string{fromPod("shop", "state", "size", "16Mi"), fromPod("shop", "plain")} {
		require.Equal(t, "precious", d.Read(d.Mount("m", options)))
		d.Unmount(dir)
	}
	d.requireOnly("plain", "shop/state")
}

func TestResticIsInstalledAndRemovedWithTheDriver(t *testing.T) {
	t.Parallel()
	d := newVault(t).driver(t, "local", dirPool, "")
	d = driver{d.With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))}
	installed, old := driver{d.With("STOWAGE_POOL=local")}, d.WriteFile("old", "#!/bin/sh\necho restic 0.9.6")
	d.Text("install", "--restic", old)
	require.Contains(t, installed.Fails("Unavailable", "backup", "ls", "-o", "json"), ".restic is restic 0.9")
	d.Text("install")
	installed.Fails("NotFound", "backup", "ls", "-o", "json")
	d.Text("install", "--restic", old)
	d.Text("uninstall")
	require.NoDirExists(t, d.Path("plugins/stowage~local"))
}

func TestTheManualsBackupCommandsWork(t *testing.T) {
	d := newLoneDriver(t, "") // its copy of the mount table would hold other tests' volumes
	sandbox.Need(t, resticProgram)
	d.onDisk("1G", "mkfs.ext4")
	script := "PATH=$0:$1:$PATH; mount --bind root /var/lib; mount -t tmpfs tmpfs /mnt; export STOWAGE_PLUGIN_DIR=$PWD/plugins HOME=$PWD\n" +
		manual.Examples(t, "sh", "mkdir secrets")[0] + "stowage unmount /mnt/notes\n" + manual.Examples(t, "sh", "restic ")[0]
	shell := exec.Command("unshare", "--mount", "sh", "-exc", script, harness.Program(""), filepath.Dir(resticProgram))
	shell.Dir = d.Dir
	output, err := harness.Try(shell)
	require.NoError(t, err)
	require.Regexp(t, `(?s)made volume "notes-copy" of 64Mi.*1 stay.*\nremember$`, output)
}

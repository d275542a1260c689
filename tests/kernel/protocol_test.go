package kernel

import (
	"encoding/base64"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestTheBareBinaryWorksOnTheBuiltInPool(t *testing.T) {
	d := newLoneDriver(t, "")
	d.Env, d.Root = nil, d.mountTmpfs("/var/lib/stowage", "size=256m")

	made := d.OK("provision", `{"name": "data", "size": "20M"}`)
	require.Equal(t, "data", made.VolumeName)
	require.EqualValues(t, 20*mebibyte, made.Volume.Size, "rounded up")
	require.Equal(t, "ext4", made.Volume.FSType)
	require.Equal(t, "own-node", made.Volume.Reach)
	dir := d.Mount("new/dir", named("data"))
	d.Write(dir, "hello")
	d.Unmount(dir)
	d.RequireNoLeftovers()

	require.False(t, *d.OK("isattached", named("data"), "node1").Attached)
	device := d.OK("attach", named("data"), "node1").Device
	require.Equal(t, []string{device}, sandbox.LoopDevices(d.PoolPath()))
	require.Equal(t, device, d.OK("waitforattach", "", named("data")).Device)
	require.True(t, *d.OK("isattached", named("data"), "node1").Attached)
	require.False(t, *d.OK("isattached", named("data"), "node2").Attached)
	require.Contains(t, d.Fails("InUse", "attach", named("data"), "node2"), "node1")

	global := d.Path("global")
	d.OK("mountdevice", global, "/dev/null", named("data"))
	require.Equal(t, "hello", d.Read(global))
	require.Equal(t, "hello", d.Read(d.Mount("new/dir", named("data"))))
	d.Fails("InUse", "unmountdevice", global)
	d.Unmount(dir)
	d.Fails("InUse", "detach", "data", "node1")
	d.OK("unmountdevice", global)
	d.OK("detach", "data", "node2")
	require.Equal(t, []string{device}, sandbox.LoopDevices(d.PoolPath()), "it stays until its own node's detach")
	d.Fails("InUse", "delete", named("data"))
	for range 2 {
		d.OK("detach", "data", "node1")
	}
	require.NoFileExists(t, device)
	for range 2 {
		d.OK("delete", named("data"))
	}
	require.Empty(t, d.Volumes())
	d.RequireNoLeftovers()
}

func TestInitSpellsOutEveryCapability(t *testing.T) {
	t.Parallel()
	for poolText, want := range map[string][2]bool{"": {false, true}, dirPool: {false, false}, imagePool + "attach: controller": {true, true}} {
		require.Equal(t, map[string]bool{
			"attach": want[0], "supportsMetrics": want[1], "fsGroup": true, "requiresFSResize": true, "selinuxRelabel": true,
		}, harness.NewDriver(t, poolText).OK("init").Capabilities)
	}
}

func TestProvisionRepeatsOrConflicts(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	for _, same := range []string{
		named("data", "size", "16Mi"),
		named("data", "SIZE", "8Mi", "fstype", "EXT4", "mode", "777"),
		`{"kubernetes.io/pvOrVolumeName": "data", "name": "other", "requestBytes": 16777216, "requestMiB": "17", "requestGiB": 1, "kubernetes.io/new": true}`,
	} {
		require.EqualValues(t, 16*mebibyte, d.OK("provision", same).Volume.Size)
	}
	for _, more := range [][]string{{"size", "17Mi"}, {"fsType", "xfs"}, {"mode", "0700"}, {"namespace", "shop"}} {
		d.Fails("Conflict", "provision", named("data", append([]string{"size", "16Mi"}, more...)...))
	}
	d.RequireSeed()
}

func TestNothingButTheReplyIsPrinted(t *testing.T) {
	d := newDriver(t, imagePool)
	options := named("data", "size", "8Mi")

	noisy := d.WithTool("mkfs.ext4", `echo out; echo err >&2; /bin/sleep 600 >/proc/$PPID/fd/1 2>&1 3>&- & exit 1`)
	require.Contains(t, noisy.Fails("Internal", "provision", options), "out err")
	d.WithTool("mkfs.ext4", `echo out; echo err >&2; exec $REAL "$@"`).OK("provision", options)

	require.Contains(t, d.WithFault("panic:opened").Fails("Internal", "mount", d.Path("m"), options), "stowage.log")
	require.Contains(t, run(t, "cat", d.PoolPath("stowage.log")), "goroutine ")
	d.RequireNoLeftovers()

	for _, spoil := range []string{`mkdir "$0"`, `mkfifo "$0"`, `ln -s ../../elsewhere "$0"`} {
		run(t, "sh", "-c", `rm -r "$0"; `+spoil, d.PoolPath("stowage.log"))
		d.OK("provision", options)
	}
	require.NoFileExists(t, d.Path("elsewhere"))
}

func TestEveryCallLeavesALineInACappedLog(t *testing.T) {
	d := newDriver(t, dirPool)
	d.OK("init")
	d.Fails("NotFound", "mount", d.Path("m"), fromPod("shop", "pv.1"))
	log := d.PoolPath("stowage.log")
	require.Regexp(t, `^.* init: Success in .*\n.* mount "pv.1" ".*/m" for "shop": NotFound in .*\n$`, run(t, "cat", log))

	for range 2 {
		require.NoError(t, os.Truncate(log, mebibyte))
		d.OK("init")
	}
	require.Equal(t, 1, strings.Count(run(t, "cat", log), "\n"))
	logs, _ := filepath.Glob(log + "*")
	require.Len(t, logs, 2)
}

func TestToolsAreFoundOrNamed(t *testing.T) {
	d := newLoneDriver(t, imagePool)
	mkfs, err := exec.LookPath("mkfs.ext4")
	require.NoError(t, err)
	require.NoError(t, unix.Mount("/dev/null", mkfs, "", unix.MS_BIND, ""))
	d.OK("init")
	reply := d.Call("provision", named("data", "size", "8Mi"))
	require.NoError(t, unix.Unmount(mkfs, 0))
	require.Equal(t, "Unavailable", reply.Code)
	require.Regexp(t, "mkfs.ext4 .* e2fsprogs", reply.Message)
	require.Empty(t, d.Volumes())

	d.OK("provision", named("data", "size", "8Mi")) // like every call here, with no PATH
}

func TestOnlyAVerbIsNotSupported(t *testing.T) {
	d := newDriver(t, imagePool)
	for _, args := range [][]string{{"frobnicate"}, {"getvolumename", named("data")}, {"Mount", "a", "b"}, {""}} {
		require.Equal(t, "Not supported", d.Call(args...).Status)
	}
	for _, args := range [][]string{{"attach", named("data"), "n"}, {"waitforattach", "", named("data")}, {"isattached", named("data"), "n"}, {"detach", "data", "n"}} {
		require.Equal(t, "Not supported", harness.NewDriver(t, dirPool).Call(args...).Status)
	}
	for _, args := range [][]string{{}, {"--bogus"}, {"--pool"}, {"mount"}, {"mount", "m"}, {"mount", named("data"), "m"}, {"mount", "", named("data")}, {"init", "x"}, {"unmount"}} {
		d.Fails("Invalid", args...)
	}
	for _, options := range []string{"", "[]", "null", "{}", `{"name": "data"`, `{"name": "data"} x`, `{name: data}`} {
		d.Fails("Invalid", "mount", d.Path("m"), options)
	}
	for _, name := range []string{"h", "help", "-f"} {
		d.Fails("NotFound", "attach", named(name), "node1")
		d.OK("provision", named(name, "size", "4Mi"))
		d.OK("attach", named(name), "node1")
		require.Equal(t, "node1", d.Describe(name).AttachedTo)
		d.OK("detach", name, "node1")
		require.Empty(t, d.Describe(name).AttachedTo)
	}
}

func TestBadInputChangesNothing(t *testing.T) {
	d := newDriver(t, imagePool)
	sized := func(size string, more ...string) string {
		return named("data", append([]string{"size", size}, more...)...)
	}
	for options, cause := range map[string]string{
		sized("-1Gi"):                         "more than zero",
		sized("0"):                            "more than zero",
		sized("99999999999999999999Ei"):       "limit",
		sized("1GB"):                          "1Gi",
		sized("512m"):                         "512Mi",
		sized("100"):                          "no unit",
		sized("64Mi", "bytesPerInode", "100"): "from 1Ki to 64Mi",
		sized("8Mi", "fsType", "ext4 -o x"):   "ext4 or xfs",
		sized("8Mi", "kubernetes.io/fsType", "../../sh"): "ext4 or xfs",
		sized("8Mi", "fsTyp", "ext4"):                    `"fsType"`,
		sized("8Mi", "thin", "true"):                     "pool.yaml",
		sized("8Mi", "mode", "rwx"):                      "octal",
		sized("8Mi", "ephemeral", "true"):                "ephemeral",
		named(strings.Repeat("n", 254), "size", "8Mi"):   "253",
		named("../x", "size", "8Mi"):                     "ASCII letters",
		named("/x", "size", "8Mi"):                       "ASCII letters",
		named(".", "size", "8Mi"):                        "ASCII letters",
		named("", "size", "8Mi"):                         "missing",
	} {
		require.Contains(t, d.Fails("Invalid", "provision", options), cause)
		require.Contains(t, d.Fails("Invalid", "mount", d.Path("m"), options), cause)
	}
	require.Contains(t, d.Fails("Invalid", "provision", named("data")), "size")
	for _, dir := range []string{d.Dir, d.PoolPath("volumes"), d.Path("pool.yaml")} {
		d.Fails("Invalid", "mount", dir, sized("8Mi"))
	}
	require.Empty(t, d.Volumes())
	require.Equal(t, "pool.yaml\nroot\n", run(t, "ls", "-A", d.Dir))
	d.OK("provision", named(strings.Repeat("n", 253), "size", "8Mi"))
}

func TestOnlyInitWorksWithoutRoot(t *testing.T) {
	d := newDriver(t, "")
	asNobody := func(args ...string) string {
		cmd := d.Command(args...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		output, _ := cmd.CombinedOutput()
		return string(output)
	}
	require.Contains(t, asNobody("init"), `{"status":"Success"`)
	require.Regexp(t, `"Denied".*sudo`, asNobody("provision", named("data", "size", "8Mi")))
	require.Contains(t, asNobody("install", "--plugin-dir", d.Path("plugins")), "as root")
	require.Empty(t, run(t, "ls", "-A", d.Dir))
}

func TestASecretGoesNowhere(t *testing.T) {
	d := newDriver(t, imagePool)
	const mark = "s3cret-m4rk"
	encoded := base64.StdEncoding.EncodeToString([]byte(mark))
	options := fromPod("shop", "data", "size", "8Mi", "kubernetes.io/secret/key", encoded)
	spy := `echo "$@" >>` + d.Path("argv") + `; /usr/bin/env >>` + d.Path("argv") + "\n"

	var said string
	// Even a tool that blurts it out does not get it into the reply.
	said += d.WithTool("mkfs.ext4", spy+"echo "+mark+" "+encoded+"; exit 1").Fails("Internal", "mount", d.Path("m"), options)
	require.NoError(t, os.Remove(d.Path("tools/mkfs.ext4")))
	said += d.WithFault("panic:staged").Fails("Internal", "mount", d.Path("m"), options)
	said += d.Fails("Invalid", "mount", options, d.Path("m"))
	said += d.Fails("Invalid", "mount", d.Path("m"), options[:len(options)-1])
	said += d.Fails("Invalid", "--"+options)
	said += d.Call(options).Output
	message := d.Fails("Invalid", "mount", d.Path("m"), fromPod("shop", "data", "kubernetes.io/secret/key", mark+"!"))
	require.Contains(t, message, `"key"`)
	dir := d.Mount("m", options)
	defer d.Unmount(dir)

	require.FileExists(t, d.Path("argv"))
	require.NoError(t, filepath.WalkDir(d.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && entry.Name() != "image" {
			said += run(t, "cat", path)
		}
		return err
	}))
	require.NotContains(t, said+message, mark)
	require.NotContains(t, said+message, encoded)
}

func TestACallEndsAtItsDeadline(t *testing.T) {
	d := newDriver(t, imagePool+"timeout: 1s")
	options := named("data", "size", "8Mi")
	require.Contains(t, d.WithTool("mkfs.ext4", "exec /bin/sleep 600").Fails("Unavailable", "provision", options), "timeout")
	require.Contains(t, d.WithFault("hang:recorded").Fails("Unavailable", "mount", d.Path("m"), options), "stuck")
	d.WriteFile("pool.yaml", "name: local\n"+imagePool)
	d.Unmount(d.Mount("m", options))
}

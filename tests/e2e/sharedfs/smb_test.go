//go:build e2e

package sharedfs

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/kills"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
)

// inSMBGuest is true in the guest. On the host it starts Samba, and runs the test in a guest.
func inSMBGuest(t *testing.T) bool {
	if guest.Inside() {
		return true
	}
	guest.Rerun(t, guest.Options{
		Modules: servers.SMBModules,
		Env:     []string{shares.Expose(t, servers.NewSamba(t))},
		Setup: fmt.Sprintf(`echo %s >/run/password; echo %s files.test >/run/hosts; mount --bind /run/hosts /etc/hosts`,
			servers.SambaPasswords["daemon"], harness.HostIP),
	})
	return false
}

// smbPool takes further settings in flow style.
func smbPool(settings string) string {
	return `backend: smb` + "\n" + `settings: {server: '\\files.test', ` + settings + "}\n"
}

const smbAccount = "user: daemon, passwordFile: /run/password"

func smbSubject() shares.Subject {
	// SQLite's users turn locks off, and others cache for long. Neither may reach the pool's own files.
	pool := smbPool("share: kube, mountOptions: [nobrl, acdirmax=60, ip=" + harness.HostIP + "], " + smbAccount)
	return shares.Subject{Pool: pool, Server: shares.Remote(), KeepsWrites: true, Kills: kills.Subject{Sample: 2, SystemCalls: true}}
}

func TestSMB(t *testing.T) {
	if !inSMBGuest(t) {
		return
	}
	shares.Run(t, smbSubject())
	t.Run("secrets", smbSecrets)
	t.Run("open-labels", smbOpenLabels)
	t.Run("signals", smbSignals)
}

func withSecret(options string, pairs ...string) string {
	var secret []string
	for n := 0; n < len(pairs); n += 2 {
		secret = append(secret, fmt.Sprintf(`"kubernetes.io/secret/%s": %q`, pairs[n], base64.StdEncoding.EncodeToString([]byte(pairs[n+1]))))
	}
	return "{" + strings.Join(secret, ",") + "," + options[1:]
}

// smbSecrets has a pool with no account of its own, and passwords that mount options do not carry as they are.
func smbSecrets(t *testing.T) {
	d := shares.NewDriver(t, smbPool("share: 'Team Files$'"))
	data, existing := harness.Named("data", "size", "16Mi"), harness.Named("old.pv", "existing", `team files$\`+d.Pool)
	commas, spaces := servers.SambaPasswords["bin"], servers.SambaPasswords["sys"]
	signedIn := withSecret(data, "username", `SHOP\bin`, "password", commas+"\r\n")
	dir := d.Mount("m", signedIn)
	asOther := withSecret(existing, "username", "sys", "domain", "SHOP", "password", spaces)
	old := d.Mount("old", asOther)
	d.Write(dir, "precious")
	harness.Run(t, "sync", dir+"/file")
	require.Equal(t, "precious", harness.Run(t, "cat", filepath.Join(old, "volumes", backends.Key(d.Pool, "data"), "data/FILE")), "names have no case")

	// Both are mounted, and a call that cannot sign in must not be given those mounts.
	said := d.Fails("Denied", "mount", d.Path("wrong"), withSecret(data, "username", `SHOP\bin`, "password", "wrong-secret"))
	said += d.Fails("Denied", "mount", d.Path("wrong"), withSecret(existing, "username", "sys", "domain", "SHOP", "password", "wrong-secret"))
	require.Contains(t, d.Fails("Denied", "mount", d.Path("wrong"), existing), "a guest")

	said += harness.Run(t, "sh", "-c", `cat /proc/self/mountinfo /proc/fs/cifs/DebugData; dmesg; cat "$0"/stowage.log "$0"/open/*/state.json`, d.PoolPath())
	for _, secret := range []string{"wrong-secret", `it's "a`, "pässwörd"} {
		require.NotContains(t, said, secret)
	}
	// An unmount gets no Secret, and must still remove the node's marker.
	// On a busy machine it can run out of time for that, and gc cannot sign in to this pool.
	d.Unmount(old)
	harness.Await(t, func() error {
		d.Unmount(dir)
		if notes, _ := os.ReadDir(d.PoolPath("leaving")); len(notes) == 0 {
			return nil
		}
		d.Unmount(d.Mount("old", asOther))
		d.Mount("m", signedIn)
		return errors.New("the unmount has left work for gc")
	})
	kept, _ := filepath.Glob("/run/stowage/*")
	require.Empty(t, kept)
}

// smbOpenLabels fails a rename over a volume's labels, which are open. Windows refuses that whichever client has
// them open, but Samba only for the same connection. So the test makes the rename that the driver would.
func smbOpenLabels(t *testing.T) {
	d := shares.NewDriver(t, smbPool("share: kube, mountOptions: [nolease, actimeo=0], "+smbAccount))
	d.OK("provision", harness.Named("data", "size", "16Mi"))
	dir := d.Mount("m", harness.Named("old.pv", "existing", filepath.Join("kube", d.Pool, "volumes", backends.Key(d.Pool, "data"))))
	current, next := filepath.Join(dir, "volume.json"), filepath.Join(dir, "volume.next.json")
	harness.Run(t, "cp", current, next)
	labels, err := os.Open(current)
	require.NoError(t, err)
	defer labels.Close()
	require.Error(t, os.Rename(next, current))
	require.Equal(t, []string{"data"}, d.Names())
	require.NoError(t, labels.Close())
	require.NoFileExists(t, current, "the failed rename has removed it")

	d.OK("expandvolume", harness.Named("data"), "", "64Mi", "16Mi")
	require.EqualValues(t, 64*backends.MiB, d.Describe("data").Size)
	require.NoFileExists(t, next)
	shares.Remove(d, "data", dir)
}

// smbSignals sends the signal with which Go preempts a goroutine, while the kernel waits for a connection.
func smbSignals(t *testing.T) {
	// A listener whose backlog is full keeps the next connection waiting, and refuses it once it is closed.
	const port = 4450
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	listener := os.NewFile(uintptr(socket), "listener")
	defer listener.Close()
	require.NoError(t, unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}))
	require.NoError(t, unix.Listen(socket, 0))
	first, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
	require.NoError(t, err)
	defer func() { require.NoError(t, first.Close()) }()

	d := shares.NewDriver(t, smbPool(fmt.Sprintf("share: kube, mountOptions: [ip=127.0.0.1, port=%d], %s", port, smbAccount)))
	call := d.WithFault("").Command("provision", harness.Named("data", "size", "16Mi")) // it has no supervisor
	var reply strings.Builder
	call.Stdout = &reply
	require.NoError(t, call.Start())
	harness.Await(t, func() error {
		const synSent = "02"
		_, err := harness.Try(exec.Command("grep", fmt.Sprintf(":%04X %s ", port, synSent), "/proc/net/tcp"))
		return err
	})
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", call.Process.Pid))
	require.NoError(t, err)
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		_ = unix.Tgkill(call.Process.Pid, id, unix.SIGURG) // the thread may have ended
	}
	require.NoError(t, listener.Close())
	require.Error(t, call.Wait())
	require.NotContains(t, reply.String(), "interrupted")
	require.Contains(t, reply.String(), "check the server")
}

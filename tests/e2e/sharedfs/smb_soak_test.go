//go:build e2e && soak

package sharedfs

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
)

func TestSMBThoroughly(t *testing.T) {
	if inSMBGuest(t) {
		shares.RunThorough(t, smbSubject())
	}
}

func TestSMBParticulars(t *testing.T) {
	if !inSMBGuest(t) {
		return
	}
	t.Run("accounts", smbAccounts)
	t.Run("sessions", smbSessions)
	t.Run("refusals", smbRefusals)
	t.Run("owners", smbOwners)
	t.Run("locks", smbLocks)
	t.Run("long-outage", smbLongOutage)
}

func smbAccounts(t *testing.T) {
	notepad := "\ufeffusername=SHOP\\sys\r\npassword=" + servers.SambaPasswords["sys"] + "\r\n"
	require.NoError(t, os.WriteFile("/run/credentials", []byte(notepad), 0o600))
	for _, settings := range []string{
		"share: public",
		"share: KUBE, credentialsFile: /run/credentials, mountOptions: [vers=3.1.1, seal]",
		"share: kube, user: daemon@SHOP, passwordFile: /run/password, mountOptions: [vers=2.1, sign, port=445]",
		"share: kube, user: kube@shop.example, passwordFile: /run/password",
	} {
		d := shares.NewDriver(t, smbPool(settings))
		d.Seed()
		shares.Remove(d, "data")
	}
}

// smbSessions has a session with no password, which the kernel would share with any mount by that user.
func smbSessions(t *testing.T) {
	d := shares.NewDriver(t, smbPool("user: games"))
	other := d.Path("other")
	harness.Run(t, "mount", "--mkdir", "-t", "cifs", "//files.test/kube", other, "-o", "username=games,password=")
	defer harness.Run(t, "umount", other)
	existing := harness.Named("old.pv", "existing", "kube")
	dir := d.Mount("m", existing)
	require.NotEqual(t, harness.Run(t, "stat", "-c%d", other), harness.Run(t, "stat", "-c%d", dir))
	d.Fails("Denied", "mount", d.Path("wrong"), withSecret(existing, "password", "wrong-secret"))
	d.Unmount(dir)
}

func smbRefusals(t *testing.T) {
	for pool, want := range map[string][2]string{
		smbPool("share: absent, " + smbAccount):                         {"Unavailable", "no such share or directory"},
		smbPool("share: kube, path: absent, " + smbAccount):             {"Unavailable", "no such share or directory"},
		smbPool("share: kube"):                                          {"Denied", "does not admit a guest"},
		smbPool("share: kube, user: daemon, passwordFile: absent"):      {"Denied", "passwordFile"},
		smbPool("share: kube, mountOptions: [port=446], " + smbAccount): {"Unavailable", "check the server"},
		smbPool("share: kube, mountOptions: [seal=no], " + smbAccount):  {"Invalid", "mountOptions"},
		smbPool(smbAccount):                                             {"Invalid", "no setting share"},
	} {
		require.Contains(t, shares.NewDriver(t, pool).Fails(want[0], "provision", harness.Named("data", "size", "16Mi")), want[1])
	}
	d := shares.NewDriver(t, smbPool(smbAccount))
	d.Fails("NotFound", "mount", d.Path("m"), harness.Named("old.pv", "existing", "kube/absent"))
}

func smbOwners(t *testing.T) {
	writeAs := func(gid, dir string) error {
		_, err := harness.Try(exec.Command("setpriv", "--reuid=1000", "--regid="+gid, "--clear-groups", "sh", "-c", `echo text >"$0/file"`, dir))
		return err
	}
	withGroup := harness.Named("data", "size", "16Mi", "kubernetes.io/mounterArgs.FsGroup", "3000")
	open := shares.NewDriver(t, smbPool("share: kube, "+smbAccount))
	dir := open.Mount("m", withGroup)
	require.NoError(t, writeAs("1", dir))
	require.Equal(t, "0:0 777\n0:0 777", harness.Run(t, "stat", "-c%u:%g %a", dir, dir+"/file"))
	shares.Remove(open, "data", dir)

	d := shares.NewDriver(t, smbPool("share: kube, mountOptions: [uid=www-data, gid=2000, file_mode=660, dir_mode=0770], "+smbAccount))
	dir = d.Mount("m", withGroup)
	require.Error(t, writeAs("3000", dir))
	require.NoError(t, writeAs("2000", dir))
	require.Equal(t, "33:2000 770\n33:2000 660", harness.Run(t, "stat", "-c%u:%g %a", dir, dir+"/file"))
	shares.Remove(d, "data", dir)
}

// smbLocks stops one node while it has a volume's lock, in a pool whose pods have no locks.
func smbLocks(t *testing.T) {
	pool := smbSubject().Pool
	a := shares.NewDriver(t, pool)
	b := harness.NewNamedDriver(t, a.Pool, pool+"timeout: 20s\n")
	b.Argv = a.Argv
	provision := harness.Named("data", "size", "16Mi")
	stopped := a.WithFault("stop:volume-drafted").Command("provision", provision)
	require.NoError(t, stopped.Start())
	harness.AwaitStopped(t, stopped.Process.Pid)
	require.NotEqual(t, "Success", b.Call("provision", provision).Status)
	require.Empty(t, b.Names())

	require.NoError(t, stopped.Process.Kill())
	require.Error(t, stopped.Wait())
	b.OK("provision", provision)
	a.Text("gc")
	shares.Remove(b, "data")
}

// smbLongOutage has cached writes wait for longer than a soft mount would keep them.
func smbLongOutage(t *testing.T) {
	const softPatience = 10 * time.Second
	s := smbSubject()
	d := shares.NewDriver(t, s.Pool)
	dir := d.Mount("m", harness.Named("data", "size", "16Mi"))
	file, err := os.Create(filepath.Join(dir, "file"))
	require.NoError(t, err)
	defer file.Close()
	text := strings.Repeat("cached", 10000)
	_, err = file.WriteString(text)
	require.NoError(t, err)

	s.Server.Stop(t)
	synced := make(chan error)
	go func() { synced <- file.Sync() }()
	time.Sleep(3 * softPatience)
	s.Server.Start(t)
	require.NoError(t, <-synced)
	require.NoError(t, file.Close())
	d.Unmount(dir)
	require.Equal(t, text, d.Read(d.Mount("m", harness.Named("data"))))
	shares.Remove(d, "data", dir)
}

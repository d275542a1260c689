package servers

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// SambaPasswords has the users of a [Samba]. Each needs an account on this machine, so they are some that Debian always has.
var SambaPasswords = map[string]string{
	"daemon": "plain-secret",
	"bin":    `,it's "a,,b" = $c\ ,`,
	"sys":    " pässwörd 密码 ",
	"games":  "",
}

// SMBModules are those that the guest needs for the kernel's SMB client, which loads its ciphers only as it mounts.
var SMBModules = strings.Fields("cifs nls_utf8 cmac hmac md5 sha512_generic ecb ccm gcm ctr ghash_generic")

// Samba is one server in the workgroup SHOP, where daemon is also kube@shop.example. All of its users may write to the
// shares "kube" and "Team Files$", and a guest too may write to "public".
type Samba struct {
	// daemon has a pid namespace, so that the processes for its connections end with it.
	daemon *harness.Daemon
	dir    string
}

const sambaConfig = `[global]
workgroup = SHOP
interfaces = %[2]s/32
bind interfaces only = yes
smb ports = 445
private dir = %[1]s/state
state directory = %[1]s/state
cache directory = %[1]s/state
lock directory = /run/samba
load printers = no
disable spoolss = yes
null passwords = yes
read only = no
username map = %[1]s/names
force user = www-data
[kube]
path = %[1]s/kube
[Team Files$]
path = %[1]s/Team Files$
[public]
path = %[1]s/public
guest ok = yes
`

// NewSamba starts a server, which ends with the test. There can be one at a time.
func NewSamba(t testing.TB) *Samba {
	t.Helper()
	sandbox.Need(t, "smbd", "pdbedit")
	harness.AddHostIP(t)
	s := &Samba{dir: sandbox.Dir(t)}
	harness.Run(t, "install", "-d", "-m755", s.dir, s.Path("state"), "/run/samba", "/var/log/samba")
	harness.Run(t, "install", "-d", "-owww-data", s.Path("kube"), s.Path("Team Files$"), s.Path("public"))
	config := s.Path("smb.conf")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, sambaConfig, s.dir, harness.HostIP), 0o644))
	require.NoError(t, os.WriteFile(s.Path("names"), []byte("daemon = kube@shop.example\n"), 0o644))
	for user, password := range SambaPasswords {
		add := exec.Command("pdbedit", "--configfile", config, "--create", "--password-from-stdin", "--user", user)
		add.Stdin = strings.NewReader(strings.Repeat(password+"\n", 2))
		_, err := harness.Try(add)
		require.NoError(t, err)
	}
	s.daemon = &harness.Daemon{
		Argv: []string{"unshare", "--pid", "--fork", "sh", "-c", `smbd --foreground --debug-stdout --configfile "$0" & wait`, config},
		Log:  harness.LogFile("smbd"), Wrapped: true,
	}
	s.Start(t)
	t.Cleanup(func() { s.Stop(t) })
	return s
}

// Path is where the server keeps a share, or a file in one.
func (s *Samba) Path(elements ...string) string {
	return filepath.Join(s.dir, filepath.Join(elements...))
}

// Start starts the server again after Stop.
func (s *Samba) Start(t testing.TB) {
	t.Helper()
	// The old server's pid file would name a process of the new one.
	harness.Run(t, "rm", "-f", "/run/samba/smbd.pid")
	s.daemon.Start(t)
	harness.Await(t, func() error {
		conn, err := net.Dial("tcp", harness.HostIP+":445")
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// Stop ends the server as a crash would.
func (s *Samba) Stop(t testing.TB) {
	t.Helper()
	s.daemon.Kill(t)
}

// Pause has the server answer nothing, though its connections stay open.
func (s *Samba) Pause(t testing.TB) { s.signal(t, "STOP") }

// Resume undoes Pause.
func (s *Samba) Resume(t testing.TB) { s.signal(t, "CONT") }

func (s *Samba) signal(t testing.TB, signal string) {
	t.Helper()
	harness.Run(t, "nsenter", "--pid", fmt.Sprint("--target=", s.daemon.Pid(t)), "sh", "-c", "kill -s "+signal+" -- -1")
}

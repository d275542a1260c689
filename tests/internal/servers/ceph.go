// Package servers runs real storage servers inside a test's sandbox, at harness.HostIP.
package servers

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/uuid"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// Ceph is one monitor and one OSD, with cephx. The user "kube" has the profile rbd on the pool "rbd".
type Ceph struct {
	Monitor, OSD *harness.Daemon
	Key, KeyFile string

	dir string
}

const cephConfig = `[global]
fsid = %[1]s
mon host = [v2:%[2]s:3300,v1:%[2]s:6789]
public addr = %[2]s
run dir = %[3]s
crash dir = %[3]s
keyring = %[3]s/keyring
log file = /dev/stderr
mon cluster log to file = false
mon data = %[3]s/mon
mon data avail crit = 0
auth allow insecure global id reclaim = false
paxos propose interval = 0.05
paxos min wait = 0.01
osd data = %[3]s/osd
osd crush chooseleaf type = 0
osd pool default size = 1
osd pool default pg autoscale mode = off
bluestore block create = true
bluestore block size = 10737418240
[client]
log file = /dev/null
`

// once shares a server among a package's tests.
type once[Server any] struct {
	starting sync.Once
	server   *Server
}

func (o *once[Server]) get(t testing.TB, start func(testing.TB) *Server) *Server {
	t.Helper()
	o.starting.Do(func() {
		harness.AddHostIP(t)
		o.server = start(t)
	})
	require.NotNil(t, o.server, "the server did not start")
	return o.server
}

var ceph once[Ceph]

// GetCeph returns the cluster, which the first call starts.
func GetCeph(t testing.TB) *Ceph {
	t.Helper()
	sandbox.Need(t, "ceph-mon", "ceph-osd", "rbd", "rbd-fuse")
	return ceph.get(t, startCeph)
}

func startCeph(t testing.TB) *Ceph {
	c := &Ceph{dir: sandbox.Dir(t)}
	config, osdID := filepath.Join(c.dir, "ceph.conf"), string(uuid.NewUUID())
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, cephConfig, uuid.NewUUID(), harness.HostIP, c.dir), 0o600))
	daemon := func(name, id string) *harness.Daemon {
		return (&harness.Daemon{Argv: []string{name, "--foreground", "--conf", config, "--id", id}, Log: harness.LogFile(name)}).Start(t)
	}
	c.Admin(t, `ceph-authtool --create-keyring keyring --gen-key --name client.admin --cap mon 'allow *' --cap osd 'allow *'
		ceph-authtool keyring --gen-key --name osd.0 --cap mon 'allow profile osd' --cap osd 'allow *'
		ceph-authtool keyring --gen-key --name client.kube --cap mon 'profile rbd' --cap osd 'profile rbd pool=rbd'
		ceph-authtool keyring --gen-key --name mon. --cap mon 'allow *'
		mkdir mon osd; ceph-mon --mkfs --id a --keyring keyring`)
	c.Monitor = daemon("ceph-mon", "a")
	c.Admin(t, "ceph osd create "+osdID+"; ceph-osd --mkfs --id 0 --osd-uuid "+osdID)
	c.OSD = daemon("ceph-osd", "0")
	c.Key = c.Admin(t, "ceph osd pool create rbd 8; rbd pool init rbd; ceph auth get-key client.kube | tee kube.key")
	c.KeyFile = filepath.Join(c.dir, "kube.key")
	return c
}

// Admin runs a shell script with Ceph's tools set up, and returns its output.
func (c *Ceph) Admin(t testing.TB, script string) string {
	t.Helper()
	return harness.Run(t, "timeout", "120", "env", "-C", c.dir, "CEPH_CONF="+filepath.Join(c.dir, "ceph.conf"), "sh", "-ec", script)
}

// Pool returns a pool.yaml without its name. Nothing answers at its first monitor.
// settings has further ones, in flow style.
func (c *Ceph) Pool(settings string) string {
	return fmt.Sprintf("backend: rbd\nsettings: {monitors: ['%[1]s:6790', %[1]s], user: kube, %[2]s}\n", harness.HostIP, settings)
}

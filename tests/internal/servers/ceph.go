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

	dir, monitors string
}

const cephConfig = `[global]
fsid = %[1]s
%[4]s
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

var ceph, secondCeph once[Ceph]

// GetCeph returns the cluster, which the first call starts.
func GetCeph(t testing.TB) *Ceph {
	t.Helper()
	sandbox.Need(t, "ceph-mon", "ceph-osd", "rbd", "rbd-fuse")
	return ceph.get(t, func(t testing.TB) *Ceph {
		const ip = harness.HostIP
		return startCeph(t, "", "'"+ip+":6790', "+ip, "mon host = [v2:"+ip+":3300,v1:"+ip+":6789]")
	})
}

// GetSecondCeph returns another cluster, which speaks only msgr2, and only with encryption.
func GetSecondCeph(t testing.TB) *Ceph {
	t.Helper()
	sandbox.Need(t, "ceph-mon", "ceph-osd", "rbd", "rbd-fuse")
	return secondCeph.get(t, func(t testing.TB) *Ceph {
		const monitor = harness.HostIP + ":3301"
		return startCeph(t, "second-", "'"+monitor+"'",
			"mon host = [v2:"+monitor+"]\nms bind msgr1 = false\nms service mode = secure\nms mon service mode = secure")
	})
}

// startCeph takes the monitors as pool.yaml has them, and the lines of ceph.conf that say how the cluster is reached.
func startCeph(t testing.TB, logPrefix, monitors, network string) *Ceph {
	c := &Ceph{dir: sandbox.Dir(t), monitors: monitors}
	config, osdID := filepath.Join(c.dir, "ceph.conf"), string(uuid.NewUUID())
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, cephConfig, uuid.NewUUID(), harness.HostIP, c.dir, network), 0o600))
	daemon := func(name, id string) *harness.Daemon {
		return (&harness.Daemon{Argv: []string{name, "--foreground", "--conf", config, "--id", id}, Log: harness.LogFile(logPrefix + name)}).Start(t)
	}
	c.Admin(t, `ceph-authtool --create-keyring keyring --gen-key --name client.admin --cap mon 'allow *' --cap osd 'allow *' --cap mds 'allow *'
		ceph-authtool keyring --gen-key --name osd.0 --cap mon 'allow profile osd' --cap osd 'allow *'
		ceph-authtool keyring --gen-key --name client.kube --cap mon 'profile rbd' --cap osd 'profile rbd pool=rbd'
		ceph-authtool keyring --gen-key --name mon. --cap mon 'allow *'
		monmaptool --create --enable-all-features --fsid "$(ceph-conf fsid)" --addv a "$(ceph-conf mon_host)" monmap
		mkdir mon osd; ceph-mon --mkfs --id a --keyring keyring --monmap monmap`)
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

// Pool returns a pool.yaml without its name. For GetCeph's cluster, the first monitor in it is unreachable. settings
// holds further settings, in YAML's flow style.
func (c *Ceph) Pool(settings string) string { return c.poolFor("kube", settings) }

func (c *Ceph) poolFor(user, settings string) string {
	return fmt.Sprintf("backend: rbd\nsettings: {monitors: [%s], user: %s, %s}\n", c.monitors, user, settings)
}

// NewPool is Pool for a new Ceph pool, which has a user of the same name.
func (c *Ceph) NewPool(t testing.TB, name, settings string) string {
	t.Helper()
	c.Admin(t, fmt.Sprintf(`ceph osd pool create %[1]s 1; rbd pool init %[1]s
		ceph auth get-or-create client.%[1]s mon 'profile rbd' osd 'profile rbd pool=%[1]s' >%[1]s.key`, name))
	return c.poolFor(name, fmt.Sprintf("pool: %s, keyFile: %s.key, %s", name, filepath.Join(c.dir, name), settings))
}

// MirrorTo runs rbd-mirror until the test ends. It copies the images of a pool for which mirroring is enabled.
func (c *Ceph) MirrorTo(t testing.TB, to *Ceph, pool string) {
	t.Helper()
	sandbox.Need(t, "rbd-mirror")
	c.Admin(t, "rbd mirror pool enable "+pool+" image; rbd mirror pool peer bootstrap create --site-name from "+pool+" >token")
	to.Admin(t, "rbd mirror pool enable "+pool+" image; rbd mirror pool peer bootstrap import --site-name to --direction rx-only "+pool+" "+c.dir+"/token")
	mirror := (&harness.Daemon{
		Argv: []string{"rbd-mirror", "-d", "--id", "admin"}, Env: []string{"CEPH_CONF=" + filepath.Join(to.dir, "ceph.conf")}, Log: harness.LogFile("rbd-mirror"),
	}).Start(t)
	t.Cleanup(func() { mirror.Kill(t) })
}

// addSnapshots takes the two steps of librbd's SnapshotCreateRequest, but gets all of the IDs at
// once: the monitor gives them out about once a second. It takes a pool, an image and a count.
const addSnapshots = `
import concurrent.futures, rados, rbd, struct, sys
with rados.Rados(conffile="ceph.conf") as cluster, cluster.open_ioctx(sys.argv[1]) as pool:
    with rbd.Image(pool, sys.argv[2], read_only=True) as image:
        header = "rbd_header." + image.id()
    count = int(sys.argv[3])
    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        ids = sorted(threads.map(lambda _: pool.create_self_managed_snap(), range(count)))
    for id in ids:
        name = b"snapshot-%d" % id
        pool.execute(header, "rbd", "snapshot_add", struct.pack("<I", len(name)) + name + struct.pack("<Q", id))
`

// AddSnapshots takes count snapshots of an image that no client has open.
func (c *Ceph) AddSnapshots(t testing.TB, pool, image string, count int) {
	t.Helper()
	c.Admin(t, fmt.Sprintf("/usr/bin/python3 -c '%s' %s %s %d", addSnapshots, pool, image, count))
}

//go:build e2e

package storage

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

// onOwnAddress gives a driver a network of its own. A server admits any client that has one of the server's addresses.
func onOwnAddress(d harness.Driver) (_ harness.Driver, address string) {
	harness.Run(d.T, "sh", "-ec", `ip netns add client; ip link add to-client type veth peer name eth0 netns client
		ip address add 192.0.2.1/24 dev to-client; ip link set to-client up
		ip -n client address add 192.0.2.2/24 dev eth0; ip -n client link set eth0 up; ip -n client link set lo up
		ip -n client route add default via 192.0.2.1`)
	d.T.Cleanup(func() { harness.Run(d.T, "sh", "-ec", "ip link delete to-client; ip netns delete client") })
	return d.Under("/usr/bin/nsenter", "--net=/run/netns/client"), "192.0.2.2"
}

func TestADirectoryMountsThoughTheServerAdmitsTheNodeToNothingElse(t *testing.T) {
	t.Parallel()
	gluster := servers.GetGluster(t)
	gluster.Create(t, "tenants")
	existing := func(name string) string { return fromPod("shop", "static.pv", "existing", name) }
	admin := harness.NewNamedDriver(t, "tenants", gluster.Pool(""))
	top := admin.Mount("top", existing("tenants"))
	harness.Run(t, "sh", "-ec", `cd "$0"; for dir in a/ours second theirs; do mkdir -p $dir; printf $dir >$dir/file; done`, top)
	admin.Unmount(top)

	d, address := onOwnAddress(harness.NewNamedDriver(t, "tenants", gluster.Pool("")))
	gluster.Set(t, "tenants", "auth.allow", "/a/ours("+address+"),/second("+address+")")
	for _, name := range []string{"tenants", "tenants/theirs"} {
		d.Fails("Unavailable", "mount", d.Path("m"), existing(name))
	}
	first, again, second := d.Mount("1", existing("tenants/a/ours")), d.Mount("2", existing("tenants/a/ours")), d.Mount("3", existing("tenants/second/"))
	require.Equal(t, "a/ours second", d.Read(first)+" "+d.Read(second))
	d.Unmount(first, second)
	d.Write(again, "written")
	require.Equal(t, "written", harness.Run(t, "cat", gluster.Brick("tenants")+"/a/ours/file"))
	d.Unmount(again)
	requireNoDaemon(d)
}

func TestClientOptionsReachTheClient(t *testing.T) {
	t.Parallel()
	gluster := servers.GetGluster(t)
	// As the kernel stores u::rwx,u:1000:rwx,g::---,m::rwx,o::---.
	acl, err := hex.DecodeString("02000000" + "01000700ffffffff" + "02000700e8030000" + "04000000ffffffff" + "10000700ffffffff" + "20000000ffffffff")
	require.NoError(t, err)
	setACL := func(settings string) error {
		d := harness.NewNamedDriver(t, "acl", gluster.Pool(settings))
		dir := d.Mount("m", named("data", "size", "16Mi"))
		defer d.Unmount(dir)
		return unix.Setxattr(dir, "system.posix_acl_access", acl, 0)
	}
	require.ErrorIs(t, setACL("volume: gv0"), unix.EOPNOTSUPP)
	require.NoError(t, setACL("volume: gv0, clientOptions: [acl, log-level=ERROR]"))
	require.Contains(t, harness.NewNamedDriver(t, "acl", gluster.Pool("clientOptions: [volfile=/etc/other]")).Fails("Invalid", "init"), "log-level")
}

func TestAPoolCanLeaveFSGroupToTheKubeletButNotForExistingStorage(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "recursive", servers.GetGluster(t).Pool("volume: gv0, recursiveFSGroup: true"))
	capabilities := d.OK("init").Capabilities
	require.True(t, capabilities["fsGroup"])
	require.False(t, capabilities["selinuxRelabel"])

	const fsGroup = "kubernetes.io/mounterArgs.FsGroup"
	d.OK("provision", named("data.pv", "size", "8Mi"))
	d.Unmount(d.Mount("m", fromPod("shop", "data.pv", fsGroup, "3000")))
	old := func(more ...string) string {
		return fromPod("shop", "old.pv", append(more, "existing", "gv0/recursive")...)
	}
	require.Contains(t, d.Fails("Denied", "mount", d.Path("m"), old(fsGroup, "3000")), "supplementalGroups")
	d.Unmount(d.Mount("m", old(fsGroup, "3000", "readOnly", "true")))
	d.Unmount(d.Mount("m", old()))
}

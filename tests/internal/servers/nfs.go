package servers

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// KernelNFS is Linux's own NFS server. A kernel has only one, so this is for a guest, with the module nfsd.
type KernelNFS struct {
	// Dir is "/" to a client of version 4, and has its own name for one of version 3. It is exported with root_squash.
	Dir string
}

// StartKernelNFS also starts the services that a client of version 3 needs.
func StartKernelNFS(t testing.TB) KernelNFS {
	t.Helper()
	sandbox.Need(t, "rpc.nfsd", "rpcbind", "mount.nfs", "tc")
	n := KernelNFS{Dir: sandbox.Dir(t)}
	harness.Run(t, "sh", "-ec", `exec >/dev/null
		mkdir -p /run/rpcbind /run/rpc_pipefs /var/lib/nfs/sm /var/lib/nfs/sm.bak /var/lib/nfs/nfsdcld; touch /var/lib/nfs/etab
		mount -t nfsd nfsd /proc/fs/nfsd; mount -t rpc_pipefs rpc_pipefs /run/rpc_pipefs
		exportfs -i -o rw,async,fsid=0,root_squash,no_subtree_check "*:$0"
		echo 10 >/proc/sys/fs/nfs/nlm_grace_period || true`, n.Dir)
	for _, argv := range [][]string{{"rpcbind", "-f"}, {"nfsdcld", "-F", "-p", "/run/rpc_pipefs"}, {"rpc.statd", "-F", "--no-notify"}, {"rpc.mountd", "-F"}} {
		(&harness.Daemon{Argv: argv, Log: harness.LogFile(argv[0])}).Start(t)
		if argv[0] == "rpcbind" {
			awaitRPC(t, "portmapper")
		}
	}
	awaitRPC(t, "status")
	awaitRPC(t, "mountd")
	n.Start(t)
	return n
}

func awaitRPC(t testing.TB, program string) {
	t.Helper()
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("rpcinfo", "-t", "127.0.0.1", program))
		return err
	})
}

// MakePath makes a directory to which a squashed root can write, and returns where the server has it.
func (n KernelNFS) MakePath(t testing.TB, name string) string {
	t.Helper()
	harness.Run(t, "install", "-d", "-o", "nobody", filepath.Join(n.Dir, name))
	return filepath.Join(n.Dir, name)
}

// Start starts the server again after Stop, with the shortest grace period that it allows.
func (KernelNFS) Start(t testing.TB) {
	t.Helper()
	harness.Run(t, "rpc.nfsd", "--grace-time", "10", "4")
}

// Stop has the server forget its clients, as a reboot would.
func (KernelNFS) Stop(t testing.TB) {
	t.Helper()
	harness.Run(t, "rpc.nfsd", "0")
}

// Pause drops every packet on the loopback device, since a kernel's threads cannot be stopped.
func (KernelNFS) Pause(t testing.TB) {
	t.Helper()
	harness.Run(t, "tc", "qdisc", "add", "dev", "lo", "root", "pfifo", "limit", "0")
}

// Resume undoes Pause.
func (KernelNFS) Resume(t testing.TB) {
	t.Helper()
	harness.Run(t, "tc", "qdisc", "delete", "dev", "lo", "root")
}

const ganeshaConfig = `NFS_CORE_PARAM { Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }
NFSV4 { Graceless = true; }
EXPORT { Export_Id = 1; Path = %s; Pseudo = /kube; Access_Type = RW; Squash = All_Squash; Anonymous_Uid = 65534; Anonymous_Gid = 65534; SecType = sys; FSAL { Name = VFS; } }
`

// StartGanesha starts an NFS server that needs nothing of the kernel. It exports "/kube" by version 4 with all_squash, until the test ends.
func StartGanesha(t testing.TB) {
	t.Helper()
	sandbox.Need(t, "ganesha.nfsd")
	harness.AddHostIP(t)
	dir := sandbox.Dir(t)
	export, config := filepath.Join(dir, "kube"), filepath.Join(dir, "ganesha.conf")
	harness.Run(t, "install", "-d", "-o", "nobody", export, "/var/lib/nfs/ganesha")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, ganeshaConfig, export), 0o644))
	server := &harness.Daemon{Argv: []string{"ganesha.nfsd", "-F", "-L", "STDOUT", "-f", config, "-p", filepath.Join(dir, "pid")}, Log: harness.LogFile("ganesha")}
	server.Start(t)
	t.Cleanup(func() { server.Kill(t) })
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("grep", "NFS SERVER INITIALIZED", server.Log))
		return err
	})
}

//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

const (
	fstabOptions = "uid=www-data,gid=2000,dir_mode=0750,file_mode=640,noperm,nobrl,cache=loose"
	nfsOptions   = "nfsvers=4.1,soft,noatime"
)

// sharedSources has the source of each old PV.
var sharedSources = map[string]string{
	"fstab":  `flexVolume: {driver: fstab/cifs, fsType: cifs, secretRef: {name: fstab}, options: {networkPath: '//` + harness.HostIP + `/Team Files$/old app', mountOptions: '` + fstabOptions + `'}}`,
	"azure":  `flexVolume: {driver: microsoft.com/smb, secretRef: {name: azure}, options: {source: '//` + harness.HostIP + `/kube', mountoptions: vers=3.0}}`,
	"nfs":    `nfs: {server: 127.0.0.1, path: /old/}, mountOptions: [` + nfsOptions + `]`,
	"cephfs": `cephfs: {monitors: [ceph.invalid], user: kube, path: /old, secretRef: {name: cephfs}}`,
}

// adoptedVolume is what a node is given for one PV.
type adoptedVolume struct {
	pool, poolText string
	options        harness.Options

	// credentials has the files of the pool's Secret.
	credentials map[string][]byte
}

func TestVolumesOfSharedFilesystemsAreAdoptedWithTheirSecrets(t *testing.T) {
	a := newAdoption(t, "shared", oldClass)
	secret := func(name, kind string, pairs ...string) {
		args := []string{"create", "secret", "generic", name, "--type", kind}
		for _, pair := range pairs {
			args = append(args, "--from-literal", pair)
		}
		a.Kubectl(args...)
	}
	// fstab/cifs's own example ends both values with a newline.
	secret("fstab", "fstab/cifs", "username=bin\n", "password="+servers.SambaPasswords["bin"]+"\n", "note=unused")
	secret("azure", "microsoft.com/smb", "username=daemon", "password="+servers.SambaPasswords["daemon"], "domain=SHOP")
	secret("cephfs", "Opaque", "ceph.client.kube=the-key")

	var pvs []string
	for name, source := range sharedSources {
		pvs = append(pvs, "shared-"+name)
		a.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: shared-%s, labels: {test: %s}},
  spec: {storageClassName: legacy, capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], %s}}`, name, a.Name, source),
			cluster.Claim(name, "legacy", "1Gi", "accessModes: [ReadWriteMany], volumeName: shared-"+name))
		a.Kubectl("label", "pvc", name, "test="+a.Name)
		a.Bound(name)
	}
	sources := func() string {
		return a.Kubectl(slices.Concat([]string{"get", "pv"}, pvs, []string{"-o=jsonpath={.items[*].spec['flexVolume', 'nfs', 'cephfs', 'mountOptions']}", "--allow-missing-template-keys"})...)
	}
	original := sources()

	plan, err := a.try()
	require.NoError(t, err)
	require.Contains(t, plan, "shared-cephfs")
	require.NotRegexp(t, "shared-(nfs|fstab|azure)", plan, "these still work, and were not named")

	plan, err = a.try(pvs...)
	require.NoError(t, err)
	require.Regexp(t, `shared-nfs .* loses the mount options soft`, plan)
	require.Regexp(t, `shared-fstab .* loses the mount options cache=loose`, plan)
	require.NotContains(t, plan, servers.SambaPasswords["daemon"])

	a.adopt(append([]string{"--apply"}, pvs...)...)
	volumes := map[string]adoptedVolume{}
	for name := range sharedSources {
		require.Equal(t, "shared-"+name+".stowage", a.Bound(name))
		volumes[name] = a.adopted("shared-" + name + ".stowage")
	}
	require.Equal(t, harness.Options{"existing": "Team Files$/old app"}, volumes["fstab"].options)
	require.Equal(t, harness.Options{"existing": "/old", "mountOptions": "noatime"}, volumes["nfs"].options)
	require.Equal(t, "password="+servers.SambaPasswords["bin"]+"\n\nusername=bin\n\n", string(volumes["fstab"].credentials["credentials"]))
	require.Equal(t, "domain=SHOP\npassword=plain-secret\nusername=daemon\n", string(volumes["azure"].credentials["credentials"]))
	require.Equal(t, "the-key", string(volumes["cephfs"].credentials["key"]))

	if harness.Soaking() {
		requireSameFiles(t, volumes)
	}
	a.adopt("--undo")
	require.Equal(t, original, sources())
}

// adopted runs the command in the pool's file, if it has one, with this test's namespace as Stowage's.
func (a *adoption) adopted(pv string) (v adoptedVolume) {
	v.pool = a.Get("pv/"+pv, "{.metadata.labels.stowage/pool}")
	v.poolText = harness.Run(a.T, "cat", filepath.Join(a.dir, v.pool+".yaml"))
	require.NoError(a.T, json.Unmarshal([]byte(a.Get("pv/"+pv, "{.spec.flexVolume.options}")), &v.options))
	if command := regexp.MustCompile(`#   (kubectl .*)`).FindStringSubmatch(v.poolText); command != nil {
		_, err := harness.Try(a.Command("sh", "-ec", strings.Replace(command[1], "-n stowage", "-n "+a.Name, 1)))
		require.NoError(a.T, err)
		require.NoError(a.T, json.Unmarshal([]byte(a.Get("secret/stowage-"+v.pool, "{.data}")), &v.credentials))
	}
	return v
}

// compareMounts runs in the guest, where $given has a directory for each volume. It mounts each as
// its old driver did and then through Stowage, and compares what the two show.
const compareMounts = `mkdir -p /var/lib/nfs/v4recovery export/old/private old
	touch /var/lib/nfs/etab; echo old data >export/old/private/file; chown -R 1234:2000 export/old; chmod 2750 export/old/private
	mount -t nfsd nfsd /proc/fs/nfsd
	exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check 127.0.0.1:/run/export
	rpc.mountd --no-nfs-version 3; rpc.nfsd --no-nfs-version 3 --grace-time 10 --lease-time 10

	list() { (cd "$1"; find . -printf '%p %U:%G %m %s\n' | sort; find . -type f -exec cat {} +); }
	compare() {
		list old >before; umount old; cat before; grep 'old data' before
		export STOWAGE_POOL=$given/$1/pool.yaml STOWAGE_ROOT=/var/lib/$1
		cp -r "$given/$1/root" "$STOWAGE_ROOT"
		stowage-lite mount /run/new "$(cat "$given/$1/options")"
		list new | diff before -
		stowage-lite unmount /run/new
	}
	PASSWD=$(cat "$given/password") mount -t cifs '//` + harness.HostIP + `/Team Files$/old app' old -o username=bin,` + fstabOptions + `
	compare fstab
	mount -t cifs //` + harness.HostIP + `/kube old -o username=daemon,password=plain-secret,rw,domain=SHOP,vers=3.0
	compare azure
	mount -t nfs 127.0.0.1:/old/ old -o ` + nfsOptions + `
	compare nfs
`

// requireSameFiles needs the guest, since the cluster's nodes have this machine's kernel.
func requireSameFiles(t *testing.T, volumes map[string]adoptedVolume) {
	sandbox.Need(t, "mount.cifs", "mount.nfs", "exportfs")
	samba, given := servers.NewSamba(t), sandbox.Dir(t)
	files := map[string][]byte{
		samba.Path("Team Files$/old app/sub/naïve"): []byte("old data\n"),
		samba.Path("kube/sub/file"):                 []byte("old data\n"),
		filepath.Join(given, "password"):            []byte(servers.SambaPasswords["bin"]),
	}
	for name, v := range volumes {
		maps.Copy(files, map[string][]byte{
			filepath.Join(given, name, "pool.yaml"):  []byte(v.poolText),
			filepath.Join(given, name, "options"):    []byte(harness.FromPod("shop", name+".stowage", flatten(v.options)...)),
			filepath.Join(given, name, "root/.keep"): nil,
		})
		for file, content := range v.credentials {
			files[filepath.Join(given, name, "root", v.pool, "credentials", file)] = content
		}
	}
	for path, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, content, 0o644))
	}
	t.Log(guest.Run(t, "given="+given+"\n"+compareMounts, append([]string{"nfsd", "nfsv4"}, servers.SMBModules...)))
}

func flatten(options harness.Options) (pairs []string) {
	for key, value := range options {
		pairs = append(pairs, key, value)
	}
	return pairs
}

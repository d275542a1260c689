package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends/all"
	"stowage/driver/internal/commandline"
)

func run(line string) (string, error) {
	app := newApp("stowage-kube")
	var stdout strings.Builder
	app.Writer = &stdout
	err := app.Run(commandline.FlagsFirst(app, strings.Fields("stowage-kube "+line)))
	return stdout.String(), err
}

func TestClassPrintsAStorageClass(t *testing.T) {
	const start = "apiVersion: storage.k8s.io/v1\nkind: StorageClass\n"
	const stowage = "allowVolumeExpansion: true\nvolumeBindingMode: WaitForFirstConsumer\n"
	for line, want := range map[string]string{
		"class": stowage + "metadata: {name: stowage}\nprovisioner: stowage-local\nreclaimPolicy: Retain",
		"class storage-class=db storage-provisioner=stowage/fast parameters.fsType=xfs mode=0700 storage-label=tier=gold reclaim-policy=delete -ojson": stowage +
			"metadata: {name: db, labels: {tier: gold}}\nprovisioner: stowage-fast\nreclaimPolicy: Delete\nparameters: {fsType: xfs, mode: '0700'}",
		"class storage-class=a storage-provisioner=acme.example/x storage-label=juju parameters.storage-class=b url=a=b,c": "" +
			"metadata: {name: a, labels: {stowage/storage-label: juju}}\nprovisioner: acme.example/x\nreclaimPolicy: Retain\nparameters: {storage-class: b, url: 'a=b,c'}",
	} {
		got, err := run(line)
		require.NoError(t, err)
		require.YAMLEq(t, start+want, got)
	}
}

func TestClassAllowsExpansionOnlyIfTheBackendCanGrow(t *testing.T) {
	cases := map[string]bool{"flavor=small": false, "mode=0700": true} // only photon has flavors
	for _, kind := range all.Kinds() {
		cases["storage-backend="+kind.Name] = !kind.FixedSize
	}
	require.Contains(t, cases, "storage-backend=flocker")
	for pair, grows := range cases {
		got, err := run("class " + pair)
		require.NoError(t, err, pair)
		require.Contains(t, got, fmt.Sprint("allowVolumeExpansion: ", grows), pair)
	}
}

func TestBadInputPrintsNothingForKubectl(t *testing.T) {
	for line, cause := range map[string]string{
		"class storage-provisioner=a":             "needs storage-class",
		"class storage-class=Big":                 "lowercase",
		"class storage-clas=a":                    `"storage-class"`,
		"class storage-label=a/b/c":               "storage-label",
		"class reclaim-policy=Recycle":            "neither Retain nor Delete",
		"class fsType":                            "not KEY=VALUE",
		"class fsType=xfs parameters.fsType=ext4": "twice",
		"class fsType=ntfs":                       "ext4 or xfs",
		"class fsTyp=xfs":                         `"fsType"`,
		"class storage-backend=zfs":               "give one of: ",
		"class storage-backend=dir flavor=a":      "flavor",
		"class keepFree=0":                        "pool.yaml",
		"class size=1Gi":                          "each claim",
		"manifests pool.yaml":                     "unexpected argument",
		"manifests --pol x":                       "--help",
		"manifests --pool missing.yaml":           "no such file",
		"manifests --plugin-dir plugins":          "absolute",
		"manifests --image=":                      "not an image",
		"provisioner -provisioner=a/b/c":          "-provisioner",
		"provisioner -execCommand /missing":       "-execCommand",
		"volumes destroy":                         "at least one",
		"volumes list -o wide":                    "text or json",
		"volumes list --kubeconfig /missing":      "/missing",
		"snapshot create db":                      "CLAIM NAME",
		"snapshot rm monday -n Shop":              "not one",
		"restore db":                              "--snapshot",
		"move db":                                 "--to-node or --to-class",
		"move --to-node a":                        "it takes CLAIM",
		"move db --to-node=":                      "is empty",
		"move db --to-node a --size 10":           "no unit",
		"evacuate":                                "it takes NODE",
		"frobnicate":                              "frobnicate",
	} {
		stdout, err := run(line)
		require.ErrorContains(t, err, cause, line)
		require.Empty(t, stdout, line)
	}
}

func TestManifestsNameTheCauseOfABadFlag(t *testing.T) {
	for flags, cause := range map[string]string{
		"--namespace Storage":                          "lower-case",
		"--pull-secret a_b":                            "not the name of a Secret",
		"--pull-secret a --pull-secret a":              "twice",
		"--port 0":                                     "1 to 65535",
		"--port 65536":                                 "1 to 65535",
		"--default-class stowage-local":                "give one of: local",
		"--reclaim-policy Recycle":                     "neither Retain nor Delete",
		"--requests 48Mi":                              "not KEY=VALUE",
		"--requests mem=48Mi":                          "not cpu, memory",
		"--requests memory=48m":                        "memory=48Mi",
		"--limits memory=1GB":                          "memory=48Mi",
		"--limits memory=32Mi":                         "below the request 48Mi",
		"--node-selector disk:nvme":                    "not KEY=VALUE",
		"--node-selector a=b,a=c":                      "twice",
		"--node-selector a==b":                         "letters and digits",
		"--toleration a=b:Never":                       "NoSchedule, PreferNoSchedule or NoExecute",
		"--toleration =b":                              "not a valid key",
		"--pod-monitor-label app.kubernetes.io/name=a": "always stowage",
		"--prometheus-rule-label a/b/c=d":              "not a valid key",
	} {
		stdout, err := run("manifests " + flags)
		require.ErrorContains(t, err, cause, flags)
		require.Empty(t, stdout, flags)
	}
}

func TestAUsersTextStaysTextInTheManifests(t *testing.T) {
	text, err := run(`manifests --plugin-dir /a"#{b}: --image x:"y`)
	require.NoError(t, err)
	require.Contains(t, text, `- "--plugin-dir=/a\"#{b}:"`)
	require.Contains(t, text, `image: "x:\"y"`)
	require.Contains(t, text, "provisioner: stowage-local\n")
}

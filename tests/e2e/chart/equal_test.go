//go:build e2e

package chart

import (
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"

	"stowage/driver/pool"
)

const sharedPool = "{name: ceph, backend: rbd, settings: {monitors: [a.example, b.example]}}"

// both returns the objects, once the chart and the manifests are seen to agree on them.
func both(t *testing.T, pools []string, values, flags string) objects {
	t.Helper()
	text, err := manifests(t, pools, flags)
	require.NoError(t, err)
	printed, charted := parse(t, text), chartObjects(t, withPools(values, pools))
	require.Equal(t, takePools(t, printed), takePools(t, charted))
	require.Equal(t, toYAML(t, printed), toYAML(t, charted))
	for id, object := range printed {
		require.Equal(t, "stowage", field[string](t, object, "metadata", "labels", "app.kubernetes.io/name"), id)
	}
	return printed
}

// takePools removes the pools' text and its digest, since Helm keeps neither comments nor the order of keys.
func takePools(t *testing.T, o objects) map[string][]any {
	pools := map[string][]any{}
	for file, text := range decode[corev1.ConfigMap](t, o["ConfigMap/stowage-pools"]).Data {
		p, err := pool.Parse([]byte(text))
		require.NoError(t, err, text)
		pools[file] = []any{p.Name, p.Kind.Name, p.Root, p.Settings, p.Inline, p.Timeout, p.Nodes, p.ControllerAttaches, p.CSI}
	}
	delete(o["ConfigMap/stowage-pools"], "data")
	delete(field[map[string]any](t, o["DaemonSet/stowage"], "spec", "template", "metadata", "annotations"), "stowage/pools")
	return pools
}

func agent(t *testing.T, o objects) corev1.PodTemplateSpec {
	return decode[appsv1.DaemonSet](t, o["DaemonSet/stowage"]).Spec.Template
}

func TestTheDefaultsCanReplaceTheReleasedObjects(t *testing.T) {
	now := both(t, nil, "", "")
	text, err := os.ReadFile("../testdata/released-manifests.yaml")
	require.NoError(t, err)
	released := parse(t, string(text))
	require.ElementsMatch(t, slices.Collect(maps.Keys(released)), slices.Collect(maps.Keys(now)))
	for id, immutable := range map[string][][]string{
		"DaemonSet/stowage":          {{"spec", "selector"}, {"metadata", "namespace"}},
		"StorageClass/stowage-local": {{"provisioner"}, {"reclaimPolicy"}, {"volumeBindingMode"}},
		"CSIDriver/stowage-local":    {{"spec"}},
		"ClusterRoleBinding/stowage": {{"roleRef"}},
		"RoleBinding/stowage":        {{"roleRef"}},
	} {
		for _, path := range immutable {
			require.Equal(t, field[any](t, released[id], path...), field[any](t, now[id], path...), id)
		}
	}
	require.Equal(t, "keep", field[string](t, now["Namespace/stowage"], "metadata", "annotations", "helm.sh/resource-policy"))
}

func TestEveryValueHasItsFlag(t *testing.T) {
	o := both(t, []string{
		`{name: fast, backend: Image, root: '/mnt/a "b" #c', attach: Controller, timeout: 90s, nodes: {disk: nvme, ssd: "yes", version: "1.10"},
		  settings: {keepfree: 1073741824, thin: true}, inline: {namespaces: [a, "no"], maxSize: 1073741824, maxTotal: 50Gi}}`,
		`{name: "123", backend: dir, root: null, inline: {}}`,
		`{name: "no", backend: image, inline: {namespaces: []}}`,
	}, `
image: registry.example/stowage:1
imagePullSecrets: [one, {name: "2"}]
namespace: "007"
resources: {requests: {memory: 64Mi}, limits: {cpu: 0.5, memory: 1073741824}}
tolerations:
  - {key: dedicated, operator: Equal, value: "true", effect: NoSchedule}
  - {key: example.com/edge, operator: Exists}
  - {operator: Exists, effect: NoExecute}
nodeSelector: {storage: "true", example.com/role: ""}
port: 12345
defaultClass: fast
reclaimPolicy: Retain
pluginDir: '/a"#{b}:'
podMonitor: {enabled: true, labels: {release: prometheus, empty: ""}}
prometheusRule: {enabled: true, labels: {"on": "1"}}
`, `--image registry.example/stowage:1 --pull-secret one,2 -n 007 --requests memory=64Mi --limits cpu=0.5,memory=1073741824
		--toleration dedicated=true:noschedule --toleration example.com/edge,:NoExecute --node-selector storage=true --node-selector example.com/role=
		--port 12345 --default-class fast --reclaim-policy retain --plugin-dir /a"#{b}:
		--pod-monitor --pod-monitor-label release=prometheus,empty= --prometheus-rule-label on=1`)

	pod := agent(t, o)
	container := pod.Spec.Containers[0]
	require.Equal(t, "registry.example/stowage:1", container.Image)
	require.Equal(t, []string{"node", "--listen=:12345", "--pool-dir=/etc/stowage/pools", `--plugin-dir=/a"#{b}:`}, container.Args)
	require.Contains(t, container.Env, corev1.EnvVar{Name: "STOWAGE_PLUGIN_DIR", Value: `/a"#{b}:`})
	require.Equal(t, []corev1.ContainerPort{{Name: "metrics", ContainerPort: 12345}}, container.Ports)
	require.Equal(t, "12345", pod.Annotations["prometheus.io/port"])
	require.YAMLEq(t, "{requests: {cpu: 10m, memory: 64Mi}, limits: {cpu: 500m, memory: '1073741824'}}", toYAML(t, container.Resources))
	require.Equal(t, []corev1.LocalObjectReference{{Name: "one"}, {Name: "2"}}, pod.Spec.ImagePullSecrets)
	require.Equal(t, map[string]string{"kubernetes.io/os": "linux", "storage": "true", "example.com/role": ""}, pod.Spec.NodeSelector)
	require.Len(t, pod.Spec.Tolerations, 3)

	fast := decode[storagev1.StorageClass](t, o["StorageClass/stowage-fast"])
	require.Equal(t, map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}, fast.Annotations)
	require.Equal(t, corev1.PersistentVolumeReclaimRetain, *fast.ReclaimPolicy)
	require.Empty(t, decode[storagev1.StorageClass](t, o["StorageClass/stowage-no"]).Annotations)
	require.Equal(t, "123", decode[storagev1.CSIDriver](t, o["CSIDriver/stowage-123"]).Labels[pool.Label])
	require.Equal(t, "007", decode[rbacv1.ClusterRoleBinding](t, o["ClusterRoleBinding/stowage"]).Subjects[0].Namespace)
	for _, id := range []string{"DaemonSet/stowage", "ConfigMap/stowage-pools", "Role/stowage", "PodMonitor/stowage", "PrometheusRule/stowage"} {
		require.Equal(t, "007", field[string](t, o[id], "metadata", "namespace"), id)
	}
	require.Equal(t, "prometheus", field[string](t, o["PodMonitor/stowage"], "metadata", "labels", "release"))
}

func TestAPoolWithCSIGetsItsObjectsAndOnlyTheRightsThatItNeeds(t *testing.T) {
	resources := func(o objects) (all []string) {
		for _, rule := range decode[rbacv1.ClusterRole](t, o["ClusterRole/stowage"]).Rules {
			all = append(all, rule.Resources...)
		}
		return all
	}
	off := both(t, []string{"{name: fast, backend: image, csi: false}"}, "snapshotClasses: true", "--snapshot-classes")
	require.Equal(t, both(t, []string{"{name: fast, backend: image}"}, "", ""), off)
	require.NotContains(t, resources(off), "volumesnapshotcontents")

	pools := []string{"{name: fast, backend: image, csi: true}", "{name: fenced, backend: image, attach: controller}"}
	o := both(t, pools, "defaultClass: fast-csi\nkubeletDir: /k", "--default-class fast-csi --kubelet-dir /k")
	class := decode[storagev1.StorageClass](t, o["StorageClass/stowage-fast-csi"])
	require.Equal(t, "fast.stowage true", class.Provisioner+" "+class.Annotations["storageclass.kubernetes.io/is-default-class"])
	require.False(t, *decode[storagev1.CSIDriver](t, o["CSIDriver/fast.stowage"]).Spec.AttachRequired)
	require.Len(t, agent(t, o).Spec.Containers, 1)
	require.Contains(t, agent(t, o).Spec.Containers[0].Args, "--kubelet-dir=/k")
	require.Contains(t, resources(o), "volumesnapshotcontents")
	require.NotContains(t, resources(o), "volumeattachments")
	require.NotContains(t, o, "VolumeSnapshotClass/stowage-fast-csi")

	const withCRD = "--api-versions=snapshot.storage.k8s.io/v1/VolumeSnapshotClass"
	require.Contains(t, chartObjects(t, withPools("", pools), withCRD), "VolumeSnapshotClass/stowage-fast-csi")
	require.NotContains(t, chartObjects(t, withPools("snapshotClasses: false", pools), withCRD), "VolumeSnapshotClass/stowage-fast-csi")

	o = both(t, []string{`{name: "1", backend: image, attach: controller, csi: true}`, "{name: ceph, backend: rbd, settings: {monitors: a.example}, csi: true}"}, "snapshotClasses: true", "--snapshot-classes")
	require.True(t, *decode[storagev1.CSIDriver](t, o["CSIDriver/1.stowage"]).Spec.AttachRequired)
	require.False(t, *decode[storagev1.CSIDriver](t, o["CSIDriver/ceph.stowage"]).Spec.StorageCapacity)
	require.Contains(t, resources(o), "volumeattachments")
	require.Equal(t, "ceph.stowage", o["VolumeSnapshotClass/stowage-ceph-csi"]["driver"])
}

func TestAgentsCanTolerateNothing(t *testing.T) {
	require.Empty(t, agent(t, both(t, nil, "tolerations: []", "--toleration none")).Spec.Tolerations)
}

func TestASharedPoolTakesNoHostPort(t *testing.T) {
	o := both(t, []string{sharedPool, "{name: some, backend: rbd, settings: {monitors: a.example}, nodes: {ceph: client}}"}, "", "")
	pod := agent(t, o).Spec
	require.True(t, pod.HostNetwork)
	require.Empty(t, pod.Containers[0].Ports)
	require.Nil(t, pod.Containers[0].LivenessProbe)
	require.Nil(t, pod.Containers[0].ReadinessProbe)
	require.Equal(t, []string{"/stowage-kube", "ready"}, pod.Containers[0].StartupProbe.Exec.Command)
	require.Equal(t, []string{"stowage", "stowage-ceph", "stowage-some"}, decode[rbacv1.Role](t, o["Role/stowage"]).Rules[2].ResourceNames)
	require.Equal(t, "Immediate", o["StorageClass/stowage-ceph"]["volumeBindingMode"])
	require.Equal(t, "Immediate", o["StorageClass/stowage-some"]["volumeBindingMode"], "a class cannot be changed, so nodes must not change it")
}

func TestTheChartChoosesItsNamespace(t *testing.T) {
	for _, c := range []struct {
		release, value, want string
		made                 bool
	}{
		{"default", "", "stowage", true},
		{"storage", "", "storage", false},
		{"storage", "other", "other", true},
		{"default", "default", "default", false},
	} {
		o := chartObjects(t, "", "--namespace", c.release, "--set-string", "namespace="+c.value)
		require.Equal(t, c.want, field[string](t, o["DaemonSet/stowage"], "metadata", "namespace"), c)
		require.Equal(t, c.made, o["Namespace/"+c.want] != nil, c)
	}
}

func TestAChangedPoolRestartsTheAgents(t *testing.T) {
	changed := chartObjects(t, "pools: [{name: local, backend: image, timeout: 5m}]")
	require.NotEqual(t, agent(t, chartObjects(t, "")).Annotations, agent(t, changed).Annotations)
}

func TestHelmFindsNoFaultInTheChart(t *testing.T) {
	_, err := helm(t, "lint", "--strict", chartDir, "--set", "podMonitor.enabled=true,prometheusRule.enabled=true")
	require.NoError(t, err)
}

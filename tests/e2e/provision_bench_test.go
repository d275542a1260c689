//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// stopwatch talks to the API directly, so that no kubectl is in what it times.
type stopwatch struct {
	installation
	client *kubernetes.Clientset
}

func decode[Object any](b testing.TB, manifest string) *Object {
	object := new(Object)
	require.NoError(b, yaml.Unmarshal([]byte(manifest), object))
	return object
}

// toReady times from creating the objects until all the pods are ready. With no class, they have an emptyDir.
func (s stopwatch) toReady(count int, class string) time.Duration {
	ctx, pods := s.T.Context(), s.client.CoreV1().Pods(s.Name)
	changes, err := pods.Watch(ctx, metav1.ListOptions{ResourceVersion: "0", TimeoutSeconds: new(int64(300))})
	require.NoError(s.T, err)
	defer changes.Stop()

	// Or every round would start at the same point of the kubelets' one-second cycle.
	time.Sleep(rand.N(time.Second))
	start := time.Now()
	for n := range count {
		p := pod{Name: fmt.Sprint("p", n), Volume: "emptyDir: {}"}
		if class != "" {
			p.Volume = cluster.Claimed(p.Name)
			claim := decode[corev1.PersistentVolumeClaim](s.T, cluster.Claim(p.Name, class, "128Mi", ""))
			_, err := s.client.CoreV1().PersistentVolumeClaims(s.Name).Create(ctx, claim, metav1.CreateOptions{})
			require.NoError(s.T, err)
		}
		_, err := pods.Create(ctx, decode[corev1.Pod](s.T, p.Manifest()), metav1.CreateOptions{})
		require.NoError(s.T, err)
	}
	for ready := map[string]bool{}; len(ready) < count; {
		change := <-changes.ResultChan()
		p, ok := change.Object.(*corev1.Pod)
		require.True(s.T, ok, "the pods did not become ready: %v", change)
		if slices.ContainsFunc(p.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue }) {
			ready[p.Name] = true
		}
	}
	elapsed := time.Since(start)
	s.Delete("pods,pvc", "--all")
	s.AwaitOutput("^$", "get", "pv", "-o=name")
	return elapsed
}

// compare alternates the two kinds of pod, and reports the ratio of their medians.
func (s stopwatch) compare(b *testing.B, class, unit string, count, rounds int) {
	var plain, claimed []time.Duration
	for range rounds {
		plain, claimed = append(plain, s.toReady(count, "")), append(claimed, s.toReady(count, class))
	}
	b.Logf("%d at once: emptyDir %v, %s %v", count, plain, unit, claimed)
	slices.Sort(plain)
	slices.Sort(claimed)
	b.ReportMetric(float64(claimed[rounds/2])/float64(plain[rounds/2]), fmt.Sprintf("x-emptyDir/%d-%s", count, unit))
}

// memory reports the larger of the agents' resident sets, in MB, by a field of /proc/PID/status.
func (s stopwatch) memory(b *testing.B, field, unit string) {
	var most float64
	for _, node := range s.Nodes {
		status := node.Shell(b, "cat /proc/$(pgrep -f '^/stowage-kube node')/status")
		kibibytes, err := strconv.ParseFloat(regexp.MustCompile(field + `:\s*(\d+)`).FindStringSubmatch(status)[1], 64)
		require.NoError(b, err)
		most = max(most, kibibytes*1024/1e6)
		b.Log(node.Name, strings.Fields(strings.Join(regexp.MustCompile(`Rss\w+:.*`).FindAllString(status, 2), " ")))
	}
	b.ReportMetric(most, unit)
}

// addOthers makes bound claims and volumes that belong to another driver.
func (s stopwatch) addOthers(count int) {
	const workers = 10
	var running sync.WaitGroup
	for worker := range workers {
		running.Go(func() {
			for n := worker; n < count; n += workers {
				name := fmt.Sprint("other-", n)
				volume := decode[corev1.PersistentVolume](s.T, fmt.Sprintf(`{metadata: {name: %[1]s}, spec: {storageClassName: other, capacity: {storage: 1Gi},
  accessModes: [ReadWriteOnce], csi: {driver: other.example, volumeHandle: %[1]s}, claimRef: {namespace: %[2]s, name: %[1]s}}}`, name, s.Name))
				claim := decode[corev1.PersistentVolumeClaim](s.T, cluster.Claim(name, "other", "1Gi", "volumeName: "+name))
				_, err := s.client.CoreV1().PersistentVolumes().Create(s.T.Context(), volume, metav1.CreateOptions{})
				if err == nil {
					_, err = s.client.CoreV1().PersistentVolumeClaims(s.Name).Create(s.T.Context(), claim, metav1.CreateOptions{})
				}
				if err != nil {
					s.T.Error(err)
				}
			}
		})
	}
	running.Wait()
}

func BenchmarkProvisioning(b *testing.B) {
	installedPools = map[string]string{"local": imagePool}
	c := cluster.Get(b)
	s := stopwatch{installation: installation{c.Namespace(b, "bench")}}
	for _, node := range c.Nodes {
		node.Import(b, harness.Program("stowage.tar"))
	}
	s.install()
	config, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	require.NoError(b, err)
	config.QPS = -1
	s.client = kubernetes.NewForConfigOrDie(config)

	s.compare(b, "stowage-local", "claims", 1, 45) // where in the kubelet's cycle a pod starts changes its time by up to a second
	s.compare(b, "stowage-local", "claims", 30, 5)
	s.memory(b, "VmRSS", "MB/after-those")

	s.StartSnapshotController(b)
	s.apply(map[string]string{"local": imagePool + "csi: true"})
	s.AwaitAgents()
	s.compare(b, "stowage-local-csi", "CSI-claims", 1, 25)
	s.compare(b, "stowage-local-csi", "CSI-claims", 30, 1)
	s.memory(b, "VmRSS", "MB/after-those-with-CSI")
	s.install()

	s.addOthers(5000)
	s.memory(b, "VmHWM", "peak-MB/as-5000-others-arrive")
	s.System().Delete("pods", "--all")
	s.AwaitAgents()
	s.memory(b, "VmHWM", "peak-MB/starting-among-5000")
	b.ReportMetric(0, "ns/op")
}

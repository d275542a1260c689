//go:build e2e && soak

// Package external runs Kubernetes' external storage suite, which tests/k8ssuite builds, against both classes of an image pool.
package external

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	suiteProgram = "k8ssuite.test"
	poolText     = "name: suite\nbackend: image\ncsi: true\nsettings: {keepFree: 0}\n"
)

var (
	focus     = flag.String("focus", "", "run only the specs that match this regular expression")
	processes = flag.Int("procs", 6, "how many specs run at once")
)

// leftOut match the specs that this cluster cannot run. The suite itself skips those for what a class does not advertise.
var leftOut = []string{
	`\[Disruptive\]`,         // they stop the kubelet with ssh and systemctl
	`any volume data source`, // it needs the images of a populator and its validator
}

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "k8s-e2e-programs"), Cgroups: true})
}

func TestCSI(t *testing.T) {
	cluster.Get(t).StartSnapshotController(t)
	requireSuite(t, "csi", 100)
}

func TestFlex(t *testing.T) {
	requireSuite(t, "flex", 61,
		`with pvc data source`,                      // after checking the clone, they read the PV's CSI handle
		`second pod from using an in-use ReadWrite`, // the driver refuses that pod, but not in the words that the kubelet has for CSI
	)
}

var (
	installing    sync.Once
	imageVariable string
)

func install(ns cluster.Namespace) {
	for _, node := range ns.Nodes {
		node.Import(ns.T, harness.Program("stowage.tar"))
	}
	file := filepath.Join(sandbox.Dir(ns.T), "pool.yaml")
	require.NoError(ns.T, os.WriteFile(file, []byte(poolText), 0o644))
	manifests, err := ns.Stowage("manifests", "--pool="+file)
	require.NoError(ns.T, err)
	ns.System().Apply(manifests)
	ns.AwaitAgents()
	// The kernel grows a mounted xfs for any root, and ext4 only with a capability that a sandbox may lack.
	const fields = "parameters: {csi.storage.k8s.io/fstype: xfs}, volumeBindingMode: WaitForFirstConsumer, allowVolumeExpansion: true"
	ns.Class("xfs-csi", "suite.stowage", fields)
	ns.Class("xfs-flex", "stowage-suite", fields)
}

// requireSuite takes the number of specs that must pass, since the suite skips whatever it takes for unsupported.
func requireSuite(t *testing.T, class string, specs int, alsoLeftOut ...string) {
	ns := cluster.Get(t).Namespace(t, class)
	installing.Do(func() {
		imageVariable = importStandIns(t, ns.Cluster)
		install(ns)
	})
	definition, err := filepath.Abs("testdata/" + class + ".yaml")
	require.NoError(t, err)
	report := strings.TrimSuffix(harness.LogFile("suite-"+class), ".log") + ".json"
	suite := ns.Command(harness.Program("ginkgo"), fmt.Sprint("--procs=", *processes), "--timeout=3h", "--no-color", "--silence-skips",
		"--focus="+*focus, "--skip="+strings.Join(append(alsoLeftOut, leftOut...), "|"),
		"--output-dir="+filepath.Dir(report), "--json-report="+filepath.Base(report),
		harness.Program(suiteProgram), "--", "-storage.testdriver="+definition)
	suite.Env = append(suite.Env, imageVariable, "HOME="+sandbox.Dir(t))
	suite.Stdout, suite.Stderr = os.Stdout, os.Stderr
	if err := suite.Run(); err != nil {
		ns.LogAgents()
		t.Fatal(err)
	}
	if passed := countPassed(t, report); *focus == "" {
		require.Equal(t, specs, passed, "specs that passed")
	} else {
		require.Positive(t, passed, "no spec has run")
	}
	requireNothingLeft(ns)
}

func countPassed(t *testing.T, report string) (passed int) {
	text, err := os.ReadFile(report)
	require.NoError(t, err)
	var suites []struct {
		SpecReports []struct{ LeafNodeType, State string }
	}
	require.NoError(t, json.Unmarshal(text, &suites))
	for _, spec := range suites[0].SpecReports {
		if spec.LeafNodeType == "It" && spec.State == "passed" {
			passed++
		}
	}
	return passed
}

// requireNothingLeft looks on the nodes, where the suite does not.
func requireNothingLeft(ns cluster.Namespace) {
	ns.AwaitOutput("^$", "get", "pv", "-o=name")
	for _, node := range ns.Nodes {
		node.AwaitReleased(ns.T, "suite")
		require.Empty(ns.T, node.Driver(ns.T, "suite").Names(), node.Name)
	}
}

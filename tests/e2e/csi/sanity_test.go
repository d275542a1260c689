//go:build e2e

package csi

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/stretchr/testify/require"
)

// sanityVariable makes the test binary run csi-sanity. That can run only once in a process, and refuses the flag -parallel.
const sanityVariable = "STOWAGE_TEST_SANITY"

type sanityConfig struct {
	Dir, Endpoint, AccessType string
}

type exitStatus int

func (s *exitStatus) Fail() { *s = 1 }

func runSanity(text string) int {
	var given sanityConfig
	if err := json.Unmarshal([]byte(text), &given); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	flag.Parse()
	config := sanity.NewTestConfig()
	config.Address, config.TestVolumeAccessType = given.Endpoint, given.AccessType
	config.TargetPath, config.StagingPath = filepath.Join(given.Dir, "target"), filepath.Join(given.Dir, "staging")
	config.TestVolumeSize, config.TestVolumeExpandSize, config.IdempotentCount = size, 2*size, 2
	var status exitStatus
	sanity.Test(&status, config)
	return int(status)
}

// These are csi-sanity's reasons for skipping a case, by what a pool does not advertise.
var (
	neverOffered = []string{
		"Modify volume not supported", "Modify Volume not supported", "ControllerModifyVolume not supported",
		"ControllerGetVolumeHealth not supported", "ControllerListVolumeHealth not supported", "NodeGetStorageHealth not supported",
		"GroupControllerService not supported",
	}
	noController = []string{"ControllerPublishVolume not supported", "ControllerUnpublishVolume not supported", "Controller Publish, UnpublishVolume not supported"}
	noCopies     = []string{
		"Snapshot not supported", "Volume Cloning not supported",
		"CreateSnapshot not supported", "DeleteSnapshot not supported", "ListSnapshots not supported", "GetSnapshot not supported",
	}
	noSnapshotTopology = []string{"SNAPSHOT_ACCESSIBILITY_CONSTRAINTS not supported"}
	noAttachLimit      = []string{"testnodevolumeattachlimit not enabled", "ControllerPublishVolume.readonly field not supported"}
)

func TestSanity(t *testing.T) {
	t.Parallel()
	fixed := func(text string) func(*testing.T) string { return func(*testing.T) string { return text } }
	for name, c := range map[string]struct {
		pool       func(*testing.T) string
		accessType string
		skips      []string
	}{
		"image":       {fixed(imagePool + "attach: controller\n"), "mount", slices.Concat(noSnapshotTopology, noAttachLimit)},
		"image-block": {fixed(imagePool), "block", slices.Concat(noSnapshotTopology, noController)},
		"dir":         {fixed(dirPool), "mount", slices.Concat(noController, noCopies, []string{"NodeGetVolume not supported"})},
		"rbd":         {cephPool, "mount", slices.Concat(noSnapshotTopology, noController, []string{"GetCapacity not supported"})},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "sanity", c.pool(t), "")
			passed, skips := r.sanity(c.accessType)
			t.Logf("%d cases passed; skipped: %v", passed, skips)
			require.Positive(t, passed)
			require.ElementsMatch(t, slices.Concat(neverOffered, c.skips), slices.Collect(maps.Keys(skips)))
			require.Empty(t, r.Volumes())
			require.JSONEq(t, "[]", r.Text("snapshot", "ls", "-o", "json"))
		})
	}
}

// sanity requires that no case fails. It counts the skipped ones by their reason.
func (r *rig) sanity(accessType string) (passed int, skips map[string]int) {
	config, err := json.Marshal(sanityConfig{r.Dir, r.endpoint(), accessType})
	r.must(err)
	cmd := exec.Command("/proc/self/exe", "-ginkgo.no-color", "-ginkgo.fail-fast", "-ginkgo.json-report="+r.Path("report.json"))
	cmd.Env = append(os.Environ(), sanityVariable+"="+string(config))
	output, err := cmd.CombinedOutput()
	require.NoError(r.T, err, "%s", output)

	text, err := os.ReadFile(r.Path("report.json"))
	r.must(err)
	var suites []struct {
		SpecReports []struct {
			State   string
			Failure struct{ Message string }
		}
	}
	r.must(json.Unmarshal(text, &suites))
	skips = map[string]int{}
	for _, report := range suites[0].SpecReports {
		switch report.State {
		case "passed":
			passed++
		case "skipped":
			skips[report.Failure.Message]++
		}
	}
	return passed, skips
}

//go:build e2e

package backup

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/manual"
)

func TestTheTutorialEndsWithTheRestoredNote(t *testing.T) {
	startS3(t)
	ns := cluster.Get(t).Namespace(t, "tutorial")
	t.Cleanup(func() {
		if t.Failed() {
			ns.LogAgents()
		}
	})
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(manual.Read(t, "../../../docs/tutorial.md"), -1)

	// The first block pushes the image to a registry, which this cluster does not have.
	require.Contains(t, blocks[0][1], "make push")
	importImage(ns)
	script := "IMAGE=stowage:dev\n"
	for _, block := range blocks[1:] {
		script += block[1]
	}
	output := follow(ns, "exec 2>&1\n"+strings.NewReplacer("https://s3.example", "http://"+s3Address, "image: busybox", "image: "+cluster.Image).Replace(script))

	require.Regexp(t, `(?s)node1 +trial +image[^\n]*healthy.*No space left on device.*as claim default/notes.*\nbuy milk\n`, output)
	require.Empty(t, ns.Kubectl("get", "pv,storageclass", "-o=name"))
}

//go:build e2e

package storage

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
)

func TestATreeTravelsThroughEveryKindOfStorage(t *testing.T) {
	t.Parallel()
	local := harness.NewDriver(t, "backend: image\nsettings: {keepFree: 0}\n")
	source := local.Path("tree")
	require.NoError(t, os.Mkdir(source, 0o755))
	trees.Grow(t, source, harness.RandomSeed(), 48)
	want := trees.Describe(t, source)
	// GlusterFS's client, as Stowage mounts it, has no ACLs or capabilities.
	unsupported := regexp.MustCompile(`"(system.posix_acl_\w+|security.capability)"=\w* `)
	for _, stop := range []struct {
		harness.Driver
		report string
		forget func(*trees.Entry)
	}{
		{harness.NewNamedDriver(t, "travel", cephPool(t)), "cannot hold a socket", nil},
		{glusterDriver(t, "travel"), "cannot keep its attribute", func(e *trees.Entry) { e.Attributes = unsupported.ReplaceAllString(e.Attributes, "") }},
	} {
		d := stop.Driver
		require.Contains(t, d.Text("import", "data", source), stop.report)
		source = d.Path("data.tar")
		d.Text("export", "data", source)
		d.Text("rm", "data")
		local.Text("import", "data", source)
		want.RequireSame(t, local.Mount("m", named("data")), stop.forget)
		local.Unmount(local.Path("m"))
		local.Text("rm", "data")
	}
}

func TestOnlyItsOwnNodeClearsUpAKilledImportOrExport(t *testing.T) {
	t.Parallel()
	for name, newNode := range map[string]func(*testing.T) harness.Driver{
		"rbd":       func(t *testing.T) harness.Driver { return harness.NewNamedDriver(t, "unfinished", cephPool(t)) },
		"glusterfs": func(t *testing.T) harness.Driver { return glusterDriver(t, "unfinished") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := onNode(newNode(t), "node-a"), onNode(newNode(t), "node-b")
			a.WriteFile("tree/file", "precious")
			a.KillAt("filled", "import", "data", "tree")
			require.Contains(t, b.Text("gc"), "nothing was released")
			require.Empty(t, b.Names())
			require.Contains(t, b.Fails("InUse", "import", "data", a.Path("tree"), "-o", "json"), "unfinished")
			require.Contains(t, b.Doctor(), "warning debris")

			a.Text("import", "data", "tree")
			a.KillAt("readable", "export", "data", "data.tar")
			require.Contains(t, b.Text("gc"), "nothing was released")
			require.Contains(t, a.Text("gc"), "released the leftovers")
			require.NotContains(t, b.Doctor(), "warning debris")
			b.RequireSeed()
			b.Text("rm", "data")
		})
	}
}

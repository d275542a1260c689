package kills

import (
	"encoding/json"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

const recent = "recent"

// changeAfterSnapshot leaves the seed only in the snapshot.
func changeAfterSnapshot(d harness.Driver) {
	d.Text("snapshot", "create", "data", "monday")
	d.Write(d.Mount("changing", data), recent)
	d.Unmount(d.Path("changing"))
}

// checkRollback requires that what was written last is in the volume, or else in the first snapshot that was kept.
func checkRollback(d harness.Driver, finished bool) {
	dir := d.Mount("changing", data)
	content := d.Read(dir)
	d.Write(dir, seed)
	d.Unmount(dir)
	if outcome(d, finished, true, content == seed) {
		d.OK("provision", harness.Named("other", "fromSnapshot", "monday.undo-1"))
		require.Equal(d.T, recent, d.Read(d.Mount("other", other)))
		d.Unmount(d.Path("other"))
		d.OK("delete", other)
	} else {
		require.Equal(d.T, recent, content)
	}
	var snapshots []struct{ Name string }
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("snapshot", "ls", "-o", "json")), &snapshots))
	require.Contains(d.T, snapshots, struct{ Name string }{"monday"})
	for _, s := range snapshots {
		d.Text("snapshot", "rm", s.Name)
	}
}

package kernel

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
)

func (d driver) entryFile() string {
	return d.PoolPath("volumes", backends.Key(d.Pool, "data"), "volume.json")
}

// editEntry changes the stored entry of the volume "data", as another Stowage might.
func (d driver) editEntry(edit func(entry map[string]any)) {
	var entry map[string]any
	require.NoError(d.T, json.Unmarshal([]byte(run(d.T, "cat", d.entryFile())), &entry))
	edit(entry)
	text, err := json.Marshal(entry)
	require.NoError(d.T, err)
	require.NoError(d.T, os.WriteFile(d.entryFile(), text, 0))
}

func labelsOf(entry map[string]any) map[string]any {
	labels, _ := entry["labels"].(map[string]any)
	return labels
}

func (d driver) relabelAsNew(setup string) {
	d.editEntry(func(entry map[string]any) {
		labelsOf(entry)["setup"] = setup
		delete(labelsOf(entry), "mounted")
	})
}

func TestWhatANewerStowageStoredIsKept(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.OK("provision", named("data", "size", "16Mi"))
		d.editEntry(func(entry map[string]any) { entry["later"], labelsOf(entry)["later"] = []int{1}, "kept" })
		d.Seed()
		d.Text("grant", "data", "shop")
		d.OK("expandfs", named("data"), "", "", "32Mi", "16Mi")
		d.editEntry(func(entry map[string]any) {
			require.Equal(t, []any{1.0}, entry["later"])
			require.Equal(t, map[string]any{"name": "data", "later": "kept", "owner": "shop", "mounted": true}, map[string]any{
				"name": labelsOf(entry)["name"], "later": labelsOf(entry)["later"], "owner": labelsOf(entry)["owner"], "mounted": labelsOf(entry)["mounted"],
			})
			require.NotContains(t, labelsOf(entry), "setup", "a label that was cleared stays cleared")
			labelsOf(entry)["setup"] = "importing"
		})
		require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("data")), "newer Stowage")
		d.Fails("Conflict", "expandvolume", named("data"), "", "48Mi", "32Mi")
		require.Contains(t, d.Doctor(), "fault volumes")
	})
}

func TestMkfsNeverRunsOnAUsedFilesystemWhateverTheLabelsSay(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		d.Seed("size", itoa(size), "fsType", fsType)
		run(t, "dd", "if=/dev/urandom", "of="+d.Mount("m", named("data"))+"/big", "bs=1M", "count=4")
		d.Unmount(d.Path("m"))
		d.relabelAsNew("formatting")
		require.Contains(t, d.Doctor(), "fault filesystem")
		d.Fails("Denied", "mount", d.Path("m"), fromPod("bank", "data"))
		d.RequireSeed()

		for _, wiped := range []string{"0", "2", "1024"} { // KiB
			run(t, "dd", "if=/dev/zero", "of="+d.image(), "bs=1k", "count="+wiped, "conv=notrunc")
			before := digest(t, d.image())
			for _, setup := range []string{"blank", "formatting"} {
				if wiped != "0" || setup == "blank" {
					d.relabelAsNew(setup)
					require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("data")), "holds data")
				}
			}
			require.Equal(t, before, digest(t, d.image()))
		}
	})
}

func TestAUsedFilesystemIsRecognisedByItsJournalAtAnySize(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"ext4", "2Mi"}, {"ext4", "31Mi"}, {"ext4", "300Mi"}, {"ext4", "3Gi"}, {"ext4", "11Gi"}, {"ext4", "100Gi"}, {"xfs", "11Gi"}} {
		t.Run(c[0]+" "+c[1], func(t *testing.T) {
			d := newDriver(t, thinPool)
			for _, isUsed := range []bool{true, false} {
				d.OK("provision", named("data", "size", c[1], "fsType", c[0]))
				if isUsed {
					d.Seed("size", c[1])
				}
				run(t, "dd", "if=/dev/zero", "of="+d.image(), "bs=1k", "count=2", "conv=notrunc")
				d.relabelAsNew("formatting")
				reply := d.Call("mount", d.Path("m"), named("data"))
				require.Equal(t, map[bool]string{true: "Conflict"}[isUsed], reply.Code, reply.Output)
				d.Unmount(d.Path("m"))
				d.OK("delete", named("data"))
			}
		})
	}
}

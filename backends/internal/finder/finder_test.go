package finder

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// fakeSysfs takes paths below class/block.
func fakeSysfs(t *testing.T, files map[string]string) {
	t.Setenv("STOWAGE_SYSFS", t.TempDir())
	for name, text := range files {
		path := sysfs("class/block/" + name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
}

func requireFinds(t *testing.T, want string, a Address) {
	t.Helper()
	device, err := Find(a)
	require.NoError(t, err)
	require.Equal(t, want, device, a)
}

// google_nvme_id reads the name from JSON at byte 384 of the namespace's page, on controllers of this model.
func TestGooglesNVMeDevicesAreAskedForTheirNames(t *testing.T) {
	const model = "nvme_card-pd                            \n"
	fakeSysfs(t, map[string]string{
		"nvme0n1/device/model": model, "nvme0n2/device/model": model, "nvme0n3/device/model": model, "nvme0n4/device/model": model,
		"nvme1n1/device/model": "nvme_card\n",
	})
	pages := map[string]string{
		"/dev/nvme0n1": `{"device_name":"persistent-disk-0"}`,
		"/dev/nvme0n2": `{"device_name": "data", "disk_type": "PERSISTENT"}`,
		"/dev/nvme0n3": "",
		"/dev/nvme1n1": `{"device_name":"local"}`,
	}
	t.Cleanup(func() { identifyNamespace = queryNamespace })
	identifyNamespace = func(e entry) (*[4096]byte, error) {
		text, answers := pages[e.deviceFile()]
		if !answers {
			return nil, errors.New("it has been detached")
		}
		var page [4096]byte
		copy(page[384:], text)
		return &page, nil
	}
	for name, want := range map[string]string{"data": "/dev/nvme0n2", "dat": "", "local": "", "": ""} {
		requireFinds(t, want, Address{Serial: name})
	}
}

func TestOnlyAUUIDIsKnownByItsStart(t *testing.T) {
	fakeSysfs(t, map[string]string{"vdb/serial": "7d3f1c2e-5b8a-4e6f-9", "vdc/serial": "data-disk-for-shop-1"})
	requireFinds(t, "/dev/vdb", Address{Serial: "7d3f1c2e-5b8a-4e6f-9c0d-1a2b3c4d5e6f"})
	requireFinds(t, "", Address{Serial: "data-disk-for-shop-10"})
}

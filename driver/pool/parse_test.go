package pool_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/pool"
)

const typical = `# The fast disk.
name: 2024
backend: image   # with a hard limit
root: /mnt/fast/
attach: controller
timeout: 90s
csi: yes
nodes: {disk: nvme, example.com/rack: 07, fast: true}
settings:
  keepFree: 0
  thin: yes
inline:
  namespaces: [shop, 42]
  maxSize: 1073741824
`

func TestAPoolAsPeopleSaveIt(t *testing.T) {
	for name, text := range map[string]string{
		"plain":       typical,
		"Windows":     "\ufeff" + strings.ReplaceAll(typical, "\n", "\r\n"),
		"UTF-16":      "\xff\xfe" + strings.Join(strings.Split(typical, ""), "\x00") + "\x00",
		"markers":     "---\n" + typical + "---\n",
		"other cases": strings.NewReplacer("keepFree", "keepfree", "name:", "Name:", "[shop, 42]", "shop, 42").Replace(typical),
		"JSON": "{\n\t\"name\": \"2024\", \"backend\": \"image\", \"root\": \"/mnt/fast\", \"attach\": \"controller\", \"timeout\": \"1m30s\", \"csi\": true,\n" +
			"\t\"nodes\": {\"disk\": \"nvme\", \"example.com/rack\": \"07\", \"fast\": true},\n" +
			"\t\"settings\": {\"keepFree\": 0, \"thin\": true}, \"inline\": {\"namespaces\": [\"shop\", \"42\"], \"maxSize\": \"1Gi\"}\n}",
	} {
		t.Run(name, func(t *testing.T) {
			// The second round reads what the installer would write.
			for saved := []byte(text); ; {
				p, err := pool.Parse(saved)
				require.NoError(t, err)
				require.Equal(t, "/mnt/fast/2024", p.Dir())
				require.Equal(t, "stowage/2024", p.Driver())
				require.Equal(t, backends.Values{"keepFree": "0", "thin": "true"}, p.Settings)
				require.Equal(t, pool.Inline{Namespaces: []string{"shop", "42"}, MaxSize: 1 << 30}, p.Inline)
				require.Equal(t, 90*time.Second, p.Timeout)
				require.True(t, p.ControllerAttaches)
				require.True(t, p.CSI)
				require.Equal(t, pool.Labels{"disk": "nvme", "example.com/rack": "07", "fast": "true"}, p.Nodes)
				if string(saved) != text {
					break
				}
				saved, err = p.Text()
				require.NoError(t, err)
			}
		})
	}
}

func TestABrokenPoolNamesTheCause(t *testing.T) {
	const start = "name: a\nbackend: image\n"
	for text, cause := range map[string]string{
		"":                            "empty",
		"# nothing\n":                 "empty",
		"name:a":                      "a space after the colon",
		"name: a":                     "backend is missing",
		"name: My_Pool\nbackend: dir": "line 1: name",
		"name: ../a\nbackend: dir":    "line 1: name",
		"name: a\nbackend: zfs":       "one of image, dir",
		"name: a\nbackend: dir\nattach: controller":            "no devices",
		"name: a\nbackend: rbd":                                "needs monitors",
		"name: a\nbackend: rbd\nsettings: {monitors: [a, -b]}": "line 3: monitors",
		"name: a\nbackend: rbd\nattach: controller":            "only the node itself",
		start + "nodes: [node1]":                               "kubernetes.io/hostname: NAME",
		start + "nodes: disk=nvme":                             "such as {disk: nvme}",
		start + "nodes: {disk=nvme}":                           "as `key: value`",
		start + "nodes: {a b: c}":                              "not the key of a label",
		start + "nodes: {a: b c}":                              "not the value of a label",
		start + "nodes: {a: b, a: c}":                          "twice",
		start + "nodes: {a: [b, c]}":                           "a label that they share",
		start + "nodes: {a: }":                                 "has no value",
		start + "rot: /x":                                      `line 3: unknown key "rot"; the nearest valid one is "root"`,
		start + "root: ~/data":                                 "absolute",
		start + "root: [/a]":                                   "one value",
		start + "name: b":                                      "already set on line 1",
		start + "timeout: 30":                                  "unit",
		start + "settings:\n\tthin: true":                      "tabs",
		start + "root:\u00a0/srv\ncsi: true":                   "non-breaking space",
		start + "settings: {keepFre: 1%}":                      `"keepFree"`,
		start + "settings: {keepFree: 10}":                     "percentage",
		start + "settings: {fsType: xfs}":                      "StorageClass",
		start + "inline: {maxSize: 1GB}":                       "1Gi",
		start + "inline: {namespaces: [Shop]}":                 "neither a namespace",
		start + "---\n" + start:                                "second document",
	} {
		_, err := pool.Parse([]byte(text))
		require.ErrorContains(t, err, cause, text)
	}
}

func TestTheOrderInWhichPoolsAreFound(t *testing.T) {
	dir := t.TempDir()
	write := func(file, name string) string {
		path := filepath.Join(dir, file)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte("backend: dir\nname: "+name), 0o755))
		return path
	}
	write("beside/pool.yaml", "beside")
	write("stowage~fast/pool.yaml", "fast")
	lone, linked := write("lone/stowage", ""), filepath.Join(dir, "beside/link")
	require.NoError(t, os.Symlink(lone, linked))
	find := func(choice, executable string) (pool.Pool, error) {
		return pool.Search{Choice: choice, Executable: executable, Root: "/r", PluginDir: func() (string, error) { return dir, nil }}.Find()
	}
	for want, c := range map[string][2]string{
		"/r/chosen": {write("chosen.yml", "chosen"), linked}, "/r/fast": {"fast", linked}, "/r/beside": {"", linked}, "/r/local": {"", lone},
	} {
		p, err := find(c[0], c[1])
		require.NoError(t, err)
		require.Equal(t, want, p.Dir())
	}
	require.NoError(t, os.Symlink("gone", filepath.Join(dir, "lone/pool.yaml")))
	for _, choice := range []string{"", "slow", "missing.yaml", dir, "/dev/zero"} {
		_, err := find(choice, lone)
		require.ErrorIs(t, err, backends.ErrInvalid, choice)
	}
}

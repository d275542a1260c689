package pool_test

import (
	"cmp"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/all"
	"stowage/driver/pool"
)

// The file that install writes for a pool means the same as the one that it was given.
func FuzzPoolFile(f *testing.F) {
	f.Add("name: a # the first\nbackend: image\nroot: /srv\ncsi: yes\ntimeout: 90s\nnodes: {disk: nvme}\ninline:\n  namespaces: [shop]\n  maxSize: &most 1Gi\n  maxTotal: *most\n")
	f.Add("---\nname: a\nbackend: dir\nroot: /srv\nbackup: {repository: /mnt, passwordFile: p, every: 6h, keep: {last: 4}}\n")
	f.Add("name: a\nbackend: dir\nroot: &disk /srv\nbackup: {repository: *disk, passwordFile: p}\n")
	for _, kind := range all.Kinds() {
		text := fmt.Sprintf("name: a\nbackend: %s\nsettings:\n", kind.Name)
		for _, option := range kind.Options {
			for _, value := range []string{option.Default, "a", "/a", "https://a", "a:1"} {
				if _, err := option.Check(value); option.Scope == backends.PoolScope && value != "" && err == nil {
					text += fmt.Sprintf("  %s: %q\n", option.Name, value)
					break
				}
			}
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		given, err := pool.Parse([]byte(text))
		if err != nil {
			return
		}
		require.True(t, filepath.IsAbs(given.Root) && filepath.Dir(given.Dir()) == given.Root, "the pool's directory is %s", given.Dir())
		written, err := given.Text()
		installed, parseErr := pool.Parse(written)
		require.NoError(t, cmp.Or(err, parseErr), "%s", written)
		meaning := func(p pool.Pool) pool.Pool {
			return pool.Pool{
				Name: p.Name, Kind: backends.Kind{Name: p.Kind.Name}, Root: p.Root, Settings: p.Settings, Inline: p.Inline,
				Timeout: p.Timeout, Nodes: p.Nodes, Backup: p.Backup, ControllerAttaches: p.ControllerAttaches, CSI: p.CSI,
			}
		}
		require.Equal(t, meaning(given), meaning(installed), "%s", written)
	})
}

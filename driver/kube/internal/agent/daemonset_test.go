package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestADriverIsFoundThroughAnAbsoluteLinkOnTheNode(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.MkdirAll(root+"/data/kubelet/plugins/stowage~p", 0o755))
	require.NoError(t, os.WriteFile(root+"/data/kubelet/plugins/stowage~p/p", nil, 0o755))
	require.NoError(t, os.Symlink("/data/kubelet", root+"/kubelet"))
	require.Equal(t, "/kubelet/plugins/stowage~p/p", Installed(root, "/kubelet/plugins", "p"))
	require.Empty(t, Installed(root, "/kubelet/plugins", "q"))
}

func TestABadPoolFileStopsNoOtherAndIsNoticedOnceItIsMended(t *testing.T) {
	dir := t.TempDir()
	write := func(name, text string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name+".yaml"), []byte("name: "+name+"\n"+text), 0o644))
	}
	write("good", "backend: image")
	write("bad", "backend: imag")
	a := newAgent(Config{DaemonSet: &DaemonSet{PoolDir: dir, PluginDir: "/plugins", Root: t.TempDir()}})
	require.NoError(t, a.addPools(t.Context()))
	require.True(t, a.poolNamed("stowage-good").isNodeLocal())
	_, _, err := a.poolNamed("stowage-bad").installer.sync(t.Context(), nodeSelected)
	require.ErrorContains(t, err, `"imag" is not one of`)
	require.False(t, a.hasChanged("good") || a.hasChanged("bad"))

	write("bad", "backend: image")
	write("good", "backend: image\nnodes: {disk: nvme}")
	require.True(t, a.hasChanged("good") && a.hasChanged("bad") && a.hasChanged("new"))
}

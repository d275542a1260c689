package cluster

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// Image is a container image that every node has. It contains a shell, and by default waits until it is stopped.
const Image = "busybox:local"

func writeBusybox(t testing.TB, archive string) {
	WriteImage(t, archive, v1.Config{Cmd: []string{"sh", "-c", "trap exit TERM; sleep 1d & wait"}}, nil, Image)
}

// WriteImage writes the archive of an image that has busybox, and the programs, by their absolute paths. One may replace an applet.
func WriteImage(t testing.TB, archive string, config v1.Config, programs map[string][]byte, names ...string) {
	path, err := exec.LookPath("busybox")
	require.NoError(t, err)
	busybox, err := os.ReadFile(path)
	require.NoError(t, err)

	var files bytes.Buffer
	w := tar.NewWriter(&files)
	add := func(path string, program []byte) {
		require.NoError(t, w.WriteHeader(&tar.Header{Name: path[1:], Mode: 0o755, Size: int64(len(program))}))
		_, err := w.Write(program)
		require.NoError(t, err)
	}
	add("/bin/busybox", busybox)
	for path, program := range programs {
		add(path, program)
	}
	for applet := range strings.FieldsSeq(harness.Run(t, path, "--list")) {
		if applet != "busybox" && programs["/bin/"+applet] == nil {
			require.NoError(t, w.WriteHeader(&tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}))
		}
	}
	require.NoError(t, w.WriteHeader(&tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}))
	require.NoError(t, w.Close())

	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil })
	require.NoError(t, err)
	config.Env = append(config.Env, "PATH=/bin")
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}, Config: config})
	require.NoError(t, err)
	image, err = mutate.AppendLayers(image, layer)
	require.NoError(t, err)
	images := map[name.Reference]v1.Image{}
	for _, text := range names {
		reference, err := name.ParseReference(text)
		require.NoError(t, err)
		images[reference] = image
	}
	require.NoError(t, tarball.MultiRefWriteToFile(archive, images))
}

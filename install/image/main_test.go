package main

import (
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	"github.com/stretchr/testify/require"
)

func TestTheArchiveAndThePushedImageAreTheSame(t *testing.T) {
	bin := t.TempDir()
	t.Setenv("DOCKER_CONFIG", bin)
	require.NoError(t, os.Symlink("/proc/self/exe", filepath.Join(bin, programs[0])))
	for _, program := range programs[1:] {
		require.NoError(t, os.WriteFile(filepath.Join(bin, program), []byte(program), 0o600))
	}
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	archive, reference := filepath.Join(bin, "dist/stowage.tar"), server.Listener.Addr().String()+"/stowage:1"
	require.NoError(t, run(bin, "", archive, ""))
	require.NoError(t, run(bin, "", "", reference))
	require.ErrorContains(t, run(bin, filepath.Join(bin, programs[1]), archive, ""), "RESTIC must be the path of the program")

	tag, err := name.NewTag("stowage:dev")
	require.NoError(t, err)
	saved, err := tarball.ImageFromPath(archive, &tag)
	require.NoError(t, err)
	require.NoError(t, validate.Image(saved))
	target, err := name.ParseReference(reference)
	require.NoError(t, err)
	pushed, err := remote.Image(target)
	require.NoError(t, err)

	want, err := saved.ConfigFile()
	require.NoError(t, err)
	got, err := pushed.ConfigFile()
	require.NoError(t, err)
	require.Equal(t, want, got)
	require.Equal(t, runtime.GOARCH, got.Architecture)
}

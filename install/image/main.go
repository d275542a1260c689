// Image packs the built programs into a container image, with no Docker and no
// base image, and writes it to an archive or pushes it to a registry.
package main

import (
	"archive/tar"
	"bytes"
	"debug/buildinfo"
	"debug/elf"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"stowage/install/manifests"
)

var programs = []string{"stowage-kube", "stowage", "stowage-lite"}

func main() {
	bin := flag.String("bin", "bin", "the directory of built programs")
	archive := flag.String("o", "", "write the image to this archive, as "+manifests.DefaultImage)
	reference := flag.String("push", "", "push the image to this reference, with Docker's or Podman's credentials")
	restic := flag.String("restic", "", "add this restic, which the agent then installs on each node")
	flag.Parse()
	if err := run(*bin, *restic, *archive, *reference); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(bin, restic, archive, reference string) error {
	image, err := build(bin, restic)
	if err != nil {
		return err
	}
	if reference != "" {
		target, err := name.ParseReference(reference)
		if err != nil {
			return err
		}
		return remote.Write(target, image, remote.WithAuthFromKeychain(authn.DefaultKeychain))
	}
	if archive == "" {
		return errors.New("give -o or -push")
	}
	if err := os.MkdirAll(filepath.Dir(archive), 0o755); err != nil {
		return err
	}
	return tarball.WriteToFile(archive, name.MustParseReference(manifests.DefaultImage), image)
}

// build returns the image. It records no timestamps, so the same programs always give the same digest.
func build(bin, restic string) (v1.Image, error) {
	architecture, err := architectureOf(filepath.Join(bin, programs[0]))
	if err != nil {
		return nil, err
	}
	sources := map[string]string{}
	for _, program := range programs {
		sources[program] = filepath.Join(bin, program)
	}
	if restic != "" {
		if err := checkSameMachine(restic, sources[programs[0]]); err != nil {
			return nil, err
		}
		sources["restic"] = restic
	}
	var files bytes.Buffer
	w := tar.NewWriter(&files)
	for _, program := range slices.Sorted(maps.Keys(sources)) {
		content, err := os.ReadFile(sources[program])
		if err != nil {
			return nil, err
		}
		if err := w.WriteHeader(&tar.Header{Name: program, Mode: 0o755, Size: int64(len(content))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(content); err != nil {
			return nil, err
		}
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: architecture, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/" + programs[0]}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

func architectureOf(program string) (string, error) {
	info, err := buildinfo.ReadFile(program)
	if err != nil {
		return "", err
	}
	for _, setting := range info.Settings {
		if setting.Key == "GOARCH" {
			return setting.Value, nil
		}
	}
	return "", errors.New(program + " does not say what it was built for")
}

// checkSameMachine checks that restic is built for the image's architecture. It reads the ELF header, since a packaged
// restic may have been stripped of Go's build information.
func checkSameMachine(restic, program string) error {
	theirs, err := elf.Open(restic)
	if err != nil {
		return fmt.Errorf("RESTIC must be the path of the program itself, built for Linux: %w", err)
	}
	defer func() { _ = theirs.Close() }()
	ours, err := elf.Open(program)
	if err != nil {
		return err
	}
	if theirs.Machine != ours.Machine {
		err = fmt.Errorf("%s is built for %s, and the image for %s", restic, theirs.Machine, ours.Machine)
	}
	return errors.Join(err, ours.Close())
}

package install

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// The file names of the driver's two builds.
const fullBuild, liteBuild = "stowage", "stowage-lite"

// build is what `stowage version` reports.
type build struct {
	Version  string
	Backends []string
}

func describeBuild(ctx context.Context, program string) (b build, err error) {
	output, err := exec.CommandContext(ctx, program, "version", "-o=json").Output()
	if err == nil {
		err = json.Unmarshal(output, &b)
	}
	return b, err
}

// SmallestBuild returns the path of the lite build in dir if that has the backend, and
// otherwise that of the full build. The lite build starts sooner, on every call.
func SmallestBuild(ctx context.Context, dir, backend string) (string, error) {
	path, _, err := smallestBuild(ctx, dir, backend)
	return path, err
}

func smallestBuild(ctx context.Context, dir, backend string) (path, liteVersion string, err error) {
	lite := filepath.Join(dir, liteBuild)
	b, err := describeBuild(ctx, lite)
	if err != nil {
		return "", "", fmt.Errorf("asking %s for its backends: %w", lite, err)
	}
	if slices.Contains(b.Backends, backend) {
		return lite, b.Version, nil
	}
	return filepath.Join(dir, fullBuild), b.Version, nil
}

// OwnBuild returns the program that the running one, which has the given version, should install
// for a backend. That is itself, unless it is the full build and [SmallestBuild] finds a lite one of that version beside it.
func OwnBuild(ctx context.Context, version, backend string) string {
	const self = "/proc/self/exe"
	full, err := os.Executable()
	dir := filepath.Dir(full)
	if err != nil || filepath.Base(full) != fullBuild || !isAsTrusted(filepath.Join(dir, liteBuild), self) {
		return self
	}
	if smallest, liteVersion, err := smallestBuild(ctx, dir, backend); err == nil && smallest != full && liteVersion == version {
		return smallest
	}
	return self
}

// isAsTrusted reports whether only root, or those who may change the reference file, may change the program.
// In a shared directory such as /tmp, any user could have left a program of the right name.
func isAsTrusted(program, reference string) bool {
	const groupOrOthersWrite = 0o022
	var got, want unix.Stat_t
	if unix.Lstat(program, &got) != nil || unix.Stat(reference, &want) != nil {
		return false
	}
	return got.Mode&unix.S_IFMT == unix.S_IFREG && (got.Uid == 0 || got.Uid == want.Uid) && got.Mode&^want.Mode&groupOrOthersWrite == 0
}

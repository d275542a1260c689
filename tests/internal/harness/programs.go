// Package harness runs the built programs as their real callers do.
package harness

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
)

// programsVariable names the directory of built programs. The Makefile sets it,
// so that nothing is compiled as root.
const programsVariable = "STOWAGE_TEST_BIN"

// Program returns the path of a built program.
func Program(name string) string { return filepath.Join(os.Getenv(programsVariable), name) }

// Tool returns the path of something that `make e2e-deps` has installed.
func Tool(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("STOWAGE_TEST_TOOLS"), "/opt/stowage-test"), name)
}

// Build returns a sandbox's Prepare function. It builds the make targets in the directory top, unless the Makefile has
// done so already, and copies the programs to where any user can run them.
func Build(top string, targets ...string) func(scratch string) error {
	return func(scratch string) error {
		bin := filepath.Join(scratch, "bin")
		cmd := exec.Command("make", append([]string{"-s", "-C", top, "BIN=" + bin}, targets...)...)
		if built := os.Getenv(programsVariable); built != "" {
			cmd = exec.Command("cp", "-rL", built, bin)
		}
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, output)
		}
		return os.Setenv(programsVariable, bin)
	}
}

// Soaking reports whether the tests run under `make soak`, where fault tests run in full however long they take.
func Soaking() bool { return os.Getenv("STOWAGE_TEST_SOAK") != "" }

// RandomSeed is the Makefile's SEED.
func RandomSeed() int {
	seed, _ := strconv.Atoi(cmp.Or(os.Getenv("STOWAGE_TEST_SEED"), "1"))
	return seed
}

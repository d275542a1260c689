package commandline

import (
	"os"

	"golang.org/x/term"
)

// ProgressVariable is the environment variable that turns on progress when standard error is a pipe that leads to a
// terminal.
const ProgressVariable = "STOWAGE_PROGRESS"

// ShowsProgress reports whether progress should be drawn on standard error.
func ShowsProgress() bool {
	return os.Getenv(ProgressVariable) != "" || term.IsTerminal(int(os.Stderr.Fd()))
}

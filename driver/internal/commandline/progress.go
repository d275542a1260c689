package commandline

import (
	"os"

	"golang.org/x/term"
)

// ProgressVariable asks for progress where standard error is a pipe that leads to a terminal.
const ProgressVariable = "STOWAGE_PROGRESS"

// ShowsProgress reports whether anybody is watching standard error.
func ShowsProgress() bool {
	return os.Getenv(ProgressVariable) != "" || term.IsTerminal(int(os.Stderr.Fd()))
}

package host

import (
	"context"

	utilexec "k8s.io/utils/exec"
)

// libraryRunner puts the tools that mount-utils runs through our runner, so
// that they get its deadline, search path and inherited lock.
type libraryRunner struct {
	utilexec.Interface
	ctx context.Context

	// failure is the latest tool's error. mount-utils flattens errors to text.
	failure error
}

func newLibraryRunner(ctx context.Context) *libraryRunner {
	return &libraryRunner{Interface: utilexec.New(), ctx: ctx}
}

func (r *libraryRunner) Command(name string, args ...string) utilexec.Cmd {
	return libraryCommand{
		Cmd:     r.CommandContext(r.ctx, name, args...),
		runner:  r,
		command: Command{Name: name, Args: args, mustFinish: name != "blkid"},
	}
}

type libraryCommand struct {
	utilexec.Cmd
	runner  *libraryRunner
	command Command
}

// CombinedOutput is how mount-utils runs every tool for probing and resizing.
func (c libraryCommand) CombinedOutput() ([]byte, error) {
	output, err := c.command.Run(c.runner.ctx)
	c.runner.failure = err
	if status := ExitStatus(err); status > 0 {
		return output, utilexec.CodeExitError{Err: err, Code: status}
	}
	return output, err
}

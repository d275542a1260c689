package provisioner

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/pool"
)

const (
	// callTimeout is a backstop. Stowage has a deadline of its own.
	callTimeout  = 15 * time.Minute
	lingerTime   = 5 * time.Second
	maxComplaint = 500
)

// Driver is a FlexVolume driver that can provision.
type Driver struct {
	// Provisioner is its name in a StorageClass, and FlexName in a PV.
	Provisioner string
	FlexName    string

	Executable string

	// Root, if set, is the node's root directory, in which the driver runs.
	Root string

	// Upkeep, if set, runs with each round of housekeeping.
	Upkeep func(context.Context) error

	// pool is nil for a driver that is not Stowage.
	pool *flex.Pool
}

// identify asks Stowage for its pool. Another driver is not asked, since the
// provisioner that it was written for calls only provision and delete.
func (d *Driver) identify(ctx context.Context) error {
	name, isStowage := strings.CutPrefix(d.FlexName, pool.Vendor+"/")
	if !isStowage {
		return nil
	}
	reply, err := d.call(ctx, "init")
	if err != nil {
		return err
	}
	if reply.Pool == nil || reply.Pool.Name != name {
		return fmt.Errorf("%s does not serve the pool %q, so pods would not find its volumes; run the installed driver, or set STOWAGE_POOL", d.Executable, name)
	}
	d.pool = reply.Pool
	return nil
}

func (d *Driver) isNodeLocal() bool { return d.pool != nil && d.pool.Reach == backends.OwnNode }

// Command prepares a run of a program, inside root if that is set.
func Command(ctx context.Context, root, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	if root != "" {
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: root}
	}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = lingerTime
	return cmd
}

// Ask runs a command that prints JSON, and decodes that, even if it fails.
func Ask[Answer any](cmd *exec.Cmd) (answer Answer, err error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	runErr := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Success() {
		runErr = nil // even if it left a child that holds its output
	}
	if err = cmp.Or(runErr, json.Unmarshal(stdout.Bytes(), &answer)); err == nil {
		return answer, nil
	}
	var failure flex.Reply
	if json.Unmarshal(stdout.Bytes(), &failure) == nil && failure.Message != "" {
		return answer, errors.New(failure.Message)
	}
	said := strings.Join(strings.Fields(stderr.String()+" "+stdout.String()), " ")
	return answer, fmt.Errorf("%w, having printed %q", err, said[:min(len(said), maxComplaint)])
}

func ask[Answer any](ctx context.Context, d *Driver, args ...string) (Answer, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	answer, err := Ask[Answer](Command(ctx, d.Root, d.Executable, args...))
	if err != nil {
		err = fmt.Errorf("%s %s failed: %w", d.FlexName, args[0], err)
	}
	return answer, err
}

// call runs a verb. With an error, the reply still has its code.
func (d *Driver) call(ctx context.Context, args ...string) (flex.Reply, error) {
	reply, err := ask[flex.Reply](ctx, d, args...)
	if err == nil && reply.Status != flex.Success {
		err = fmt.Errorf("%s %s failed: %s", d.FlexName, args[0], cmp.Or(reply.Message, fmt.Sprintf("its status is %q", reply.Status)))
	}
	return reply, err
}

func (d *Driver) callWith(ctx context.Context, verb string, options map[string]string) (flex.Reply, error) {
	text, err := json.Marshal(options)
	if err != nil {
		return flex.Reply{}, err
	}
	return d.call(ctx, verb, string(text))
}

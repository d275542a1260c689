package host

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// kubelets are the systemd units that may run a kubelet, which would restart a container that has been stopped.
const kubelets = "kubelet.service k3s.service k3s-agent.service rke2-server.service rke2-agent.service " +
	"k0sworker.service k0scontroller.service snap.microk8s.daemon-kubelite.service edgecore.service"

// ShutdownJob describes a run of this program while the node shuts down: after the kubelet has stopped, but while the
// network and all mounts are still up.
type ShutdownJob struct {
	Unit, Description string
	Command           string
	Env               []string
	Timeout           time.Duration
}

// Schedule creates a transient systemd unit for the job, which lasts until the next boot. It is idempotent, and does
// nothing without systemd. systemd also runs the job if somebody stops the unit by hand, so the job must check
// IsShuttingDown.
func (j ShutdownJob) Schedule(ctx context.Context) error {
	isScheduled := func() bool { return MayExist("/run/systemd/transient/" + j.Unit) }
	if !MayExist("/run/systemd/system") || isScheduled() {
		return nil
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	// Units stop in the reverse of their order, and network mounts come before remote-fs.target.
	args := []string{
		"--quiet", "--no-block", "--collect", "--remain-after-exit", "--unit=" + j.Unit, "--description=" + j.Description,
		"--property=After=network.target network-online.target remote-fs.target", "--property=Before=" + kubelets,
		"--property=ExecStop=" + strconv.Quote(program) + " " + j.Command, fmt.Sprintf("--property=TimeoutStopSec=%.0f", j.Timeout.Seconds()),
	}
	for _, variable := range j.Env {
		args = append(args, "--setenv="+variable)
	}
	if _, err := (Command{Name: "systemd-run", Args: append(args, "true")}).Run(ctx); err != nil && !isScheduled() {
		return err
	}
	return nil
}

// IsShuttingDown reports whether systemd says that the node is shutting down.
func IsShuttingDown(ctx context.Context) bool {
	state, _ := Command{Name: "systemctl", Args: []string{"is-system-running"}}.Run(ctx) // it fails for every state but "running"
	return strings.TrimSpace(string(state)) == "stopping"
}

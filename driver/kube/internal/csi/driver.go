package csi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/driver/flex"
)

const maxErrorOutput = 500

// grpcCodes maps the driver's error codes to gRPC's. After Unavailable and ResourceExhausted, Kubernetes assumes that
// the call may have taken effect, and later undoes it.
var grpcCodes = map[flex.Code]codes.Code{
	flex.Invalid:     codes.InvalidArgument,
	flex.Denied:      codes.PermissionDenied,
	flex.NotFound:    codes.NotFound,
	flex.Conflict:    codes.AlreadyExists,
	flex.InUse:       codes.FailedPrecondition,
	flex.NoSpace:     codes.ResourceExhausted,
	flex.Unavailable: codes.Unavailable,
	flex.Internal:    codes.Internal,
}

// runDriver executes the driver once, and decodes its output. Its errors are gRPC statuses. It passes the options on
// standard input, because other processes could read secrets in the arguments.
func runDriver[Answer any](ctx context.Context, s *Server, o options, args ...string) (answer Answer, err error) {
	cmd, err := s.config.Command(ctx, args...)
	if err != nil {
		return answer, status.Error(codes.Unavailable, err.Error())
	}
	if o != nil {
		text, err := json.Marshal(o)
		if err != nil {
			return answer, status.Error(codes.Internal, err.Error())
		}
		cmd.Stdin = bytes.NewReader(text)
	}
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err = runAttached(cmd)

	// Check the reply before the exit status. When the options hold a secret, the driver exits 0 even after a failure.
	var reply flex.Reply
	if json.Unmarshal(stdout.Bytes(), &reply) == nil {
		switch reply.Status {
		case flex.Failure:
			return answer, status.Error(cmp.Or(grpcCodes[reply.Code], codes.Unknown), reply.Message)
		case flex.NotSupported:
			return answer, status.Error(codes.Unimplemented, reply.Message)
		default:
		}
	}
	if err = cmp.Or(err, json.Unmarshal(stdout.Bytes(), &answer)); err == nil {
		return answer, nil
	}
	// The driver may have done any part of the work, so return Unavailable, which tells Kubernetes that the outcome is
	// unknown.
	output := strings.Join(strings.Fields(stderr.String()), " ")
	if output == "" || o.hasSecrets() {
		return answer, status.Errorf(codes.Unavailable, "the driver gave no answer to %s: %v", args[0], err)
	}
	return answer, status.Errorf(codes.Unavailable, "the driver gave no full answer to %s: %v, having printed %q", args[0], err, output[:min(len(output), maxErrorOutput)])
}

// call runs a verb or a command whose reply has only a status.
func (s *Server) call(ctx context.Context, o options, args ...string) error {
	_, err := runDriver[flex.Reply](ctx, s, o, args...)
	return err
}

// runAttached runs cmd so that it gets SIGTERM if this process dies. Otherwise a mount that was waiting for its
// volume's lock could complete after a restarted server had been told to unmount it.
func runAttached(cmd *exec.Cmd) error {
	runtime.LockOSThread() // Pdeathsig fires when the parent thread ends, not the process
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{})
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	err := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Success() {
		return nil // even if ctx ended after it finished, or a child still holds its output open
	}
	return err
}

// ignoreNotFound makes a deletion idempotent.
func ignoreNotFound(err error) error {
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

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

const maxComplaint = 500

// grpcCodes translates the driver's failures. After Unavailable and ResourceExhausted,
// Kubernetes assumes that the call may have had its effect, and will undo it.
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

// ask executes the driver once, and decodes its answer. Its errors are gRPC statuses.
// The options go to standard input, where other processes cannot read their secrets.
func ask[Answer any](ctx context.Context, s *Server, o options, args ...string) (answer Answer, err error) {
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

	// A failure that carries a secret exits 0, so the reply comes first.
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
	// Nothing says how far it got, so the code must be one that leaves that open.
	said := strings.Join(strings.Fields(stderr.String()), " ")
	if said == "" || o.hasSecrets() {
		return answer, status.Errorf(codes.Unavailable, "the driver gave no answer to %s: %v", args[0], err)
	}
	return answer, status.Errorf(codes.Unavailable, "the driver gave no full answer to %s: %v, having printed %q", args[0], err, said[:min(len(said), maxComplaint)])
}

// call runs a verb or a command whose reply has only a status.
func (s *Server) call(ctx context.Context, o options, args ...string) error {
	_, err := ask[flex.Reply](ctx, s, o, args...)
	return err
}

// runAttached interrupts the driver if this process dies. Otherwise a mount that
// was waiting for its volume could go ahead after the next server had been told to undo it.
func runAttached(cmd *exec.Cmd) error {
	runtime.LockOSThread() // the signal comes when the thread ends
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{})
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	err := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Success() {
		return nil // even if it was interrupted too late, or left a child that holds its output
	}
	return err
}

// ignoreNotFound is for removals, which succeed if there is nothing to remove.
func ignoreNotFound(err error) error {
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

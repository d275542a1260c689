// Package flex is the FlexVolume protocol: the verbs, their options, and the
// one JSON reply.
package flex

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/managed"
	"stowage/driver/internal/watchdog"
	"stowage/driver/pool"
)

// Serve answers one call on this process's standard output, and returns its
// exit status. Nothing else that the process prints reaches its caller.
func Serve(ctx context.Context, verb string, args []string, findPool func() (pool.Pool, error)) int {
	start := time.Now()
	args, err := withInput(verb, args, os.Stdin)
	if err != nil {
		return Refuse(os.Stdout, nil, err)
	}
	secrets := newRedactor(append([]string{verb}, args...))
	stdout, lines := takeOutput(secrets)
	defer lines.flush()
	defer stdout.Close() //nolint:errcheck // the write has reported

	var subject string
	reply := recoverPanic(func() Reply {
		p, err := watchdog.Run(ctx, pool.DefaultTimeout, "reading the pool", func(context.Context) (pool.Pool, error) { return findPool() })
		if err == nil {
			lines.open(p)
		}
		v, known := findVerb(verb)
		switch {
		case !known:
			return Reply{Status: NotSupported, Message: "this is not one of Stowage's verbs; `stowage --help` lists them"}
		case err != nil:
			return FailureOf(err)
		case v.needsDevices && !p.Kind.Block:
			return Reply{Status: NotSupported, Message: "the backend " + p.Kind.Name + " has no devices to attach; just mount"}
		}
		c, err := v.prepare(p, args)
		if err != nil {
			return FailureOf(err)
		}
		subject = c.subject()
		return withKubectlAdvice(runWithDeadline(ctx, v, c), p)
	})

	reply.Message = secrets.redact(reply.Message)
	log.Printf("%s%s: %s in %s%s", loggedVerb(verb), subject, cmp.Or(string(reply.Code), string(reply.Status)),
		time.Since(start).Round(100*time.Microsecond), strings.TrimSuffix(": "+reply.Message, ": "))
	return write(stdout, reply, secrets)
}

// Refuse answers a call that could not be parsed, and returns its exit status.
func Refuse(stdout io.Writer, args []string, err error) int {
	secrets := newRedactor(args)
	return write(stdout, FailureOf(backends.ErrInvalid.Errorf("%s", secrets.redact(err.Error()))), secrets)
}

func write(stdout io.Writer, reply Reply, secrets redactor) int {
	err := commandline.WriteJSON(stdout, reply, "")
	// A call with secrets always exits 0, because the kubelet logs all the arguments of a call that does not. It still
	// reads the status from the reply.
	if secrets.present || reply.Status == Success && err == nil {
		return 0
	}
	return 1
}

func runWithDeadline(ctx context.Context, v Verb, c *call) Reply {
	reply, err := watchdog.Run(ctx, c.pool.Timeout, v.Name, func(ctx context.Context) (Reply, error) {
		return recoverPanic(func() Reply {
			reply, err := v.run(ctx, c)
			if err != nil {
				return FailureOf(err)
			}
			reply.Status = Success
			return reply
		}), nil
	})
	if err != nil {
		return FailureOf(err)
	}
	return reply
}

// withKubectlAdvice rewrites the commands that a failure suggests into their kubectl form, for whoever reads it in a
// pod's events.
func withKubectlAdvice(reply Reply, p pool.Pool) Reply {
	if reply.Status == Failure {
		settings, _ := managed.Of(p) // without the settings, the advice stays as it is
		reply.Message = managed.ForKubectl(reply.Message, settings.Node, p.Name)
	}
	return reply
}

func recoverPanic(run func() Reply) (reply Reply) {
	defer func() {
		if cause := recover(); cause != nil {
			log.Printf("panic: %v\n%s", cause, debug.Stack())
			reply = FailureOf(fmt.Errorf("a bug in Stowage (%v); the call can be repeated, and the pool's %s has the trace to report", cause, logName))
		}
	}()
	return run()
}

// subject describes a call for the log. It never includes the options, which may hold secrets.
func (c *call) subject() (text string) {
	for _, part := range []string{c.request.Name, c.args["NAME"], c.args["DIR"], c.args["NODE"]} {
		if part != "" {
			text += fmt.Sprintf(" %q", part)
		}
	}
	if pod := c.request.Pod; pod != nil {
		text += " for " + backends.Quote(pod.Namespace)
	}
	return text
}

// loggedVerb returns the verb for the log. It hides one that is not a plain word, which may be misplaced JSON with
// secrets.
func loggedVerb(verb string) string {
	if engine.CheckName(verb) != nil {
		return "(malformed verb)"
	}
	return verb
}

package sharedfs

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

// A kernel client keeps writes in this node's memory until its server has them. It
// is never forced off, which would drop them, and never hidden while it may have any.

// retireKernelClients unmounts the idle clients that have delivered their writes. Its error names the others.
func (b Backend) retireKernelClients(ctx context.Context, closing string) error {
	names, err := b.idleClients(closing)
	if err != nil {
		return err
	}
	var flushed []string
	var errs []error
	for _, name := range names {
		if err := flush(ctx, b.clientDir(name)); err != nil {
			errs = append(errs, backends.ErrUnavailable.Errorf("the client at %s stays mounted, since it may have writes that its server has yet to take: %w", b.clientDir(name), err))
		} else {
			flushed = append(flushed, name)
		}
	}
	// The lock may be with a call that is waiting for a server.
	return errors.Join(append(errs, briefly(ctx, func(ctx context.Context) error {
		lock, err := b.lockClients(ctx)
		if err != nil {
			return err
		}
		defer lock.Close()
		stillIdle, err := b.idleClients(closing)
		for _, name := range flushed {
			if err == nil && slices.Contains(stillIdle, name) {
				err = b.unmountClient(ctx, name)
			}
		}
		return err
	}))...)
}

// flush fails if the client may yet deliver writes. If it never can, that is logged, and is no reason to keep it.
func flush(ctx context.Context, dir string) error {
	// syncfs cannot be interrupted, so it is not begun while the server is away.
	err := briefly(ctx, func(context.Context) error {
		root, err := openClient(dir)
		if root == nil {
			return err
		}
		return root.Close()
	})
	if isMounted, _ := host.IsMountPoint(dir); err == nil && isMounted {
		// The other half of the call's time is for letting the pod go.
		if deadline, ok := ctx.Deadline(); ok {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
			defer cancel()
		}
		err = host.Within(ctx, func() error { return host.Flush(dir) })
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) || isOutage(err) {
		return err
	}
	if err != nil {
		log.Printf("writes that were cached by the client at %s may have been lost: %v", dir, err)
	}
	return nil
}

// ExamineClients is for a backend's ExamineNode. It reports the clients that Close had to leave mounted.
func (b Backend) ExamineClients() (findings []backends.Finding) {
	if notes, _ := host.ReadDir(b.leavingDir()); len(notes) == 0 {
		return nil
	}
	names, _ := b.idleClients("") // other checks report a pool's directory that cannot be read
	for _, name := range names {
		findings = append(findings, backends.Finding{
			Check: "cached-writes", Subject: b.clientDir(name), Severity: backends.Warning,
			Problem: "its server did not answer when its last pod stopped, so it may have writes that are only in this node's memory",
			Remedy:  fmt.Sprintf("bring the server back before this node restarts, and then run `stowage --pool %s gc`", b.config.Pool),
		})
	}
	return findings
}

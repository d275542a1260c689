package clouddisk

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

// session is a connection to the cloud, together with the key or pre-provisioned reference of one volume's disk.
type session struct {
	Cloud
	key, existing string
	immutable     bool
}

// withSession connects and runs op, retrying while it returns ErrRaced. After ErrDenied it tries once more in a new
// session, because a token may expire during a long operation. Retrying is safe, since every op reads the disk before
// it acts.
func withSession[Result any](ctx context.Context, b backend, v backends.Volume, op func(session) (Result, error)) (result Result, err error) {
	for range 2 {
		var cloud Cloud
		if cloud, err = b.service.Connect(ctx, b.config); err != nil {
			break
		}
		err = retryWhileRaced(ctx, func() (err error) {
			result, err = op(session{cloud, v.Key, v.Existing, b.service.Immutable})
			return err
		})
		cloud.Close(ctx)
		if !errors.Is(err, backends.ErrDenied) {
			break
		}
	}
	return result, err
}

func (b backend) do(ctx context.Context, v backends.Volume, op func(session) error) error {
	_, err := withSession(ctx, b, v, func(s session) (struct{}, error) { return struct{}{}, op(s) })
	return err
}

// retryWhileRaced repeats op for as long as it returns ErrRaced. At the deadline it returns ErrUnavailable, naming the
// last obstacle.
func retryWhileRaced(ctx context.Context, op func() error) error {
	var obstacle string
	err := remote.Until(ctx, func() (bool, error) {
		err := op()
		if errors.Is(err, ErrRaced) {
			obstacle = err.Error()
			return false, nil
		}
		return true, err
	})
	if obstacle != "" && ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return backends.ErrUnavailable.Errorf("gave up: %s; try again", obstacle)
	}
	return err
}

// transientError is an ErrRaced with its own message.
type transientError string

func (n transientError) Error() string { return string(n) }
func (transientError) Unwrap() error   { return ErrRaced }

// disk reads the session's disk, and first waits for any operation in progress, such as one started by a call that was
// killed. It refuses a disk whose state is Unknown. Every operation reads the disk through it, so none acts on such a
// disk.
func (s session) disk(ctx context.Context) (d Disk, err error) {
	err = retryWhileRaced(ctx, func() (err error) {
		if s.existing != "" {
			d, err = s.Existing(ctx, s.existing)
		} else {
			d, err = s.Find(ctx, s.key)
		}
		if err == nil && d.State == Changing {
			return transientError(fmt.Sprintf("the disk %s is still %s", d.ID, backends.Quote(cmp.Or(d.Status, "changing"))))
		}
		return err
	})
	if err == nil && d.State == Unknown {
		return d, backends.ErrUnavailable.Errorf("the disk %s is in the state %s, and is left alone; %s",
			d.ID, backends.Quote(d.Status), cmp.Or(d.Remedy, "Stowage does not know that state, so see the service's own tools"))
	}
	return d, err
}

// change runs op on the disk's current state. If op returns ErrRaced, withSession retries it.
func (s session) change(ctx context.Context, op func(Disk) error) error {
	d, err := s.disk(ctx)
	if err != nil {
		return err
	}
	return op(d)
}

// reconcile calls act until isDone is true of the disk, and returns the disk. It always reads the disk again instead of
// trusting act's result: an operation can succeed and change nothing, or fail because someone else has just made the
// same change.
func (s session) reconcile(ctx context.Context, isDone func(Disk) (bool, error), act func(Disk) error) (d Disk, err error) {
	var failure error
	err = retryWhileRaced(ctx, func() (err error) {
		if d, err = s.disk(ctx); errors.Is(err, backends.ErrNotFound) {
			return err
		} else if err != nil {
			return cmp.Or(failure, err)
		}
		switch done, err := isDone(d); {
		case done || err != nil:
			return err
		case failure != nil:
			return failure
		case d.State == Blocked:
			return backends.ErrUnavailable.Errorf("the disk %s cannot be attached, detached, grown or deleted while it is %s; %s",
				d.ID, backends.Quote(d.Status), cmp.Or(d.Remedy, "try again once that has ended"))
		}
		switch err := act(d); {
		case errors.Is(err, ErrRaced), err != nil && ctx.Err() != nil:
			return err
		case err != nil:
			failure = err
			return transientError(err.Error())
		}
		return transientError("the service has finished with the disk " + d.ID + ", but does not show the change")
	})
	return d, err
}

package clouddisk

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

// session is a connection, and the way to find one volume's disk.
type session struct {
	Cloud
	key, existing string
	immutable     bool
}

// with repeats op while it is raced, and once more, in a new session, if it is refused:
// a token may expire while an operation runs. Every op looks before it acts, so that is safe.
func with[Result any](ctx context.Context, b backend, v backends.Volume, op func(session) (Result, error)) (result Result, err error) {
	for range 2 {
		var cloud Cloud
		if cloud, err = b.service.Connect(ctx, b.config); err != nil {
			break
		}
		err = whileRaced(ctx, func() (err error) {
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
	_, err := with(ctx, b, v, func(s session) (struct{}, error) { return struct{}{}, op(s) })
	return err
}

// whileRaced repeats op for as long as it returns ErrRaced. At the deadline it says what was in the way.
func whileRaced(ctx context.Context, op func() error) error {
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

// notYet is an ErrRaced in words of its own.
type notYet string

func (n notYet) Error() string { return string(n) }
func (notYet) Unwrap() error   { return ErrRaced }

// disk waits for whatever is being done to the disk, perhaps for a call that was
// killed. Every call reads the disk here, so none acts on one whose state is Unknown.
func (s session) disk(ctx context.Context) (d Disk, err error) {
	err = whileRaced(ctx, func() (err error) {
		if s.existing != "" {
			d, err = s.Existing(ctx, s.existing)
		} else {
			d, err = s.Find(ctx, s.key)
		}
		if err == nil && d.State == Changing {
			return notYet(fmt.Sprintf("the disk %s is still %s", d.ID, backends.Quote(cmp.Or(d.Status, "changing"))))
		}
		return err
	})
	if err == nil && d.State == Unknown {
		return d, backends.ErrUnavailable.Errorf("the disk %s is in the state %s, and is left alone; %s",
			d.ID, backends.Quote(d.Status), cmp.Or(d.Remedy, "Stowage does not know that state, so see the service's own tools"))
	}
	return d, err
}

// change runs op on the disk as it is now. If op is raced, with starts again.
func (s session) change(ctx context.Context, op func(Disk) error) error {
	d, err := s.disk(ctx)
	if err != nil {
		return err
	}
	return op(d)
}

// converge acts until the disk is as it should be, and returns it. It takes no reply's word for the outcome:
// an operation can succeed and change nothing, or fail because somebody else has just done the same.
func (s session) converge(ctx context.Context, isDone func(Disk) (bool, error), act func(Disk) error) (d Disk, err error) {
	var failure error
	err = whileRaced(ctx, func() (err error) {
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
			return notYet(err.Error())
		}
		return notYet("the service has finished with the disk " + d.ID + ", but does not show the change")
	})
	return d, err
}

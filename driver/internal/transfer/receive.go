package transfer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
)

// Receive runs the receiver's side of a copy, and returns its Done event.
func (s Side) Receive(ctx context.Context) (Event, error) {
	link, linked := NewLink(ctx, s.In, s.Out)
	start, err := link.Expect(Start)
	if err != nil {
		return Event{}, err
	}
	if _, err := link.Expect(opened); err != nil {
		return Event{}, err
	}
	if start.Job.Dir != "" {
		if err := checkDir(start.Job.Dir, s.Pool); err != nil {
			return Event{}, err
		}
	}
	options, err := json.Marshal(start.Job.Options)
	if err != nil {
		return Event{}, err
	}
	// An earlier attempt may still have the volume. Retry for as long as that can take to notice its lost link and
	// clean up.
	const pause = 200 * time.Millisecond
	for deadline := time.Now().Add(maxSilence + s.Pool.Timeout); ; time.Sleep(pause) {
		var notes notes
		hasBegun := false
		// Use ctx and not the link's context: the sender disconnects once the copy is verified, and the volume must
		// still be committed.
		volume, err := flex.Fill(ctx, s.Pool, string(options), func(_ context.Context, dir string) error {
			hasBegun = true
			return explainFull(receiver{link, dir, archive.NewReplica(dir, archive.Options{Note: notes.add})}.receive(linked))
		})
		if err == nil || hasBegun || !errors.Is(err, backends.ErrInUse) || time.Now().After(deadline) {
			return Event{Step: Done, Volume: volume, Notes: notes.list()}, cause(linked, err)
		}
		if linked.Err() != nil {
			return Event{}, context.Cause(linked)
		}
	}
}

func explainFull(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return backends.ErrNoSpace.Errorf("the files do not fit in the new volume, or its pool's disk is full; raise the claim's size, or free some space: %w", err)
	}
	return err
}

type receiver struct {
	*Link
	dir     string
	replica *archive.Replica
}

func (r receiver) receive(ctx context.Context) error {
	defer r.replica.Close()
	if err := r.Send(Message{Step: ready}); err != nil {
		return err
	}
	if err := r.replica.ReadAll(ctx, r.stream()); err != nil {
		return err
	}
	host.Checkpoint("received-all")
	if err := r.Send(Message{Step: unpacked, BlockLength: r.replica.BlockLength}); err != nil {
		return err
	}
	if err := r.flushAndSendSums(ctx); err != nil {
		return err
	}
	if err := r.Send(Message{Step: flushed}); err != nil {
		return err
	}

	if err := r.replica.Prune(ctx, r.stream()); err != nil {
		return err
	}
	host.Checkpoint("pruned")
	if err := r.replica.ReadChanges(ctx, r.stream()); err != nil {
		return err
	}
	host.Checkpoint("received-changes")
	if err := r.flushAndSendSums(ctx); err != nil {
		return err
	}
	if _, err := r.Expect(verified); err != nil {
		return err
	}
	_ = r.Send(Message{Step: accepted}) // the copy is verified, so a failure here does not matter
	return nil
}

// flushAndSendSums syncs the filesystem and sends the checksums, concurrently.
func (r receiver) flushAndSendSums(ctx context.Context) error {
	flushErr := make(chan error, 1)
	go func() { flushErr <- host.Flush(r.dir) }()
	err := r.sendStream(func(w io.Writer) error { return r.replica.WriteSums(ctx, w) })
	return cmp.Or(<-flushErr, err)
}

package transfer

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
	"stowage/driver/pool"
)

// Side is the sender or the receiver.
type Side struct {
	Pool pool.Pool
	In   io.Reader

	// Events is written only from the goroutine that calls Send or Receive.
	Out, Events io.Writer
}

// cause returns the link's failure in place of an error that was only its consequence.
func cause(linked context.Context, err error) error {
	if linked.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(linked))) {
		return context.Cause(linked)
	}
	return err
}

// Send runs the sender's side of a copy, and returns its Done event.
func (s Side) Send(ctx context.Context, e *engine.Engine) (Event, error) {
	link, ctx := NewLink(ctx, s.In, s.Out)
	start, err := link.Expect(Start)
	if err != nil {
		return Event{}, err
	}
	sender := sender{Link: link, Job: start.Job, events: s.Events, done: Event{Step: Done}, awaitUnmounted: func(context.Context) error { return nil }}
	if sender.Dir != "" {
		if err = checkDir(sender.Dir, s.Pool); err == nil {
			err = sender.send(ctx, sender.Dir)
		}
		return sender.done, cause(ctx, err)
	}
	sender.awaitUnmounted = func(ctx context.Context) error { return e.AwaitUnmounted(ctx, sender.Volume) }
	err = e.Read(ctx, engine.ReadRequest{Name: sender.Volume, Live: true}, func(ctx context.Context, files engine.Files) error {
		if s.Pool.Kind.Block {
			_, sender.total, _ = host.FilesystemSpace(files.Dir) // without it, progress has no total
		}
		return sender.send(ctx, files.Dir)
	})
	return sender.done, cause(ctx, err)
}

func checkDir(dir string, p pool.Pool) error {
	if !filepath.IsAbs(dir) {
		return backends.ErrInvalid.Errorf("the source %s is not a full path", backends.Quote(dir))
	}
	switch info, err := os.Stat(dir); {
	case errors.Is(err, fs.ErrNotExist):
		return backends.ErrNotFound.Errorf("this node has no directory %s; see whether its disk is mounted, and whether the data is on another node", backends.Quote(dir))
	case err != nil:
		return err
	case !info.IsDir():
		return backends.ErrInvalid.Errorf("%s is not a directory, and only a directory can become a volume", backends.Quote(dir))
	case host.Contains(host.FollowLinks(filepath.Clean(dir)), host.FollowLinks(filepath.Join(p.Dir(), "volumes"))):
		return backends.ErrInvalid.Errorf("%s holds the pool %q itself, so it cannot become a volume", backends.Quote(dir), p.Name)
	}
	return nil
}

type sender struct {
	*Link
	Job
	awaitUnmounted func(context.Context) error

	events io.Writer
	done   Event

	total int64
	shown time.Time
}

func (s *sender) send(ctx context.Context, dir string) error {
	if err := s.Send(Message{Step: opened}); err != nil {
		return err
	}
	if _, err := s.Expect(ready); err != nil {
		return err
	}
	var notes notes
	source := archive.NewSource(dir, archive.Options{Progress: s.progress, Note: notes.add})
	defer source.Close()
	if err := s.firstPass(ctx, source); err != nil {
		return err
	}
	s.Progress = false
	Event{Step: Copied, Bytes: s.done.Bytes}.Report(s.events)
	if _, err := s.Expect(Stopped); err != nil {
		return err
	}
	if err := s.lastPass(ctx, source); err != nil {
		return err
	}
	host.Checkpoint("verified")
	if err := s.Send(Message{Step: verified}); err != nil {
		return err
	}
	_, _ = s.Expect(accepted) // exiting sooner could lose the verified message; the receiver reports the outcome
	s.done.Notes = notes.list()
	return nil
}

func (s *sender) progress(done int64) {
	const period = 200 * time.Millisecond
	if s.Progress && time.Since(s.shown) > period {
		s.shown = time.Now()
		Event{Step: Copying, Bytes: done, Total: s.total}.Report(s.events)
	}
}

func (s *sender) firstPass(ctx context.Context, source *archive.Source) error {
	if err := s.sendStream(func(w io.Writer) error {
		totals, err := source.WriteAll(ctx, w)
		s.done.Bytes = totals.Bytes
		return err
	}); err != nil {
		return err
	}
	host.Checkpoint("sent-all")
	m, err := s.Expect(unpacked)
	if err != nil {
		return err
	}
	if err := source.ReadSums(s.stream(), m.BlockLength); err != nil {
		return err
	}
	_, err = s.Expect(flushed)
	return err
}

func (s *sender) lastPass(ctx context.Context, source *archive.Source) error {
	if err := s.awaitUnmounted(ctx); err != nil {
		return err
	}
	if err := s.sendStream(func(w io.Writer) error { return source.WriteNames(ctx, w) }); err != nil {
		return err
	}
	host.Checkpoint("sent-names")
	if err := s.sendStream(func(w io.Writer) error {
		totals, err := source.WriteChanges(ctx, w)
		s.done.ChangedBytes = totals.Bytes
		return err
	}); err != nil {
		return err
	}
	host.Checkpoint("sent-changes")
	if err := source.CheckUnchanged(ctx); err != nil {
		return err
	}
	return source.Verify(ctx, s.stream())
}

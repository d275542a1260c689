package backup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
)

// Restored is the report of a restore.
type Restored struct {
	Volume string `json:"volume"`
	Size   int64  `json:"size"`
	From   Backup `json:"from"`
	archive.Contents
}

// Print writes the report as text.
func (r Restored) Print(w io.Writer) {
	commandline.Printf(w, "made volume %q of %s from backup %s of %q, taken at %s: %s\n",
		r.Volume, backends.FormatSize(r.Size), r.From.ShortID(), r.From.Volume, r.From.Taken.Format(time.RFC3339), r.Summary())
	r.PrintNotes(w)
}

// Restore creates a new volume from a backup. Whatever the request leaves unset is taken from the backup.
func (r *Repository) Restore(ctx context.Context, e *engine.Engine, b Backup, request engine.Request, towards func(total int64) func(done int64)) (Restored, error) {
	request = b.withDefaults(request, r.pool.Kind.Block)
	result := Restored{Volume: request.Name, From: b, Contents: archive.NewContents()}
	result.Entries, result.Bytes = b.entries, b.bytes
	// Like a listing, a restore takes no lock. restic verifies everything that it reads, so a concurrent prune can make
	// it fail, but cannot corrupt it.
	v, err := e.Fill(ctx, request, func(ctx context.Context, dir string) error {
		var supplement bytes.Buffer
		err := r.run(ctx, command{args: []string{"dump", "--no-lock", b.recordID, "/" + supplementFile}, stdout: &supplement})
		if err == nil && !b.isEmpty {
			args := []string{"restore", "--no-lock", "--sparse", "--target=" + dir, b.ID}
			for _, prefix := range archive.StoragePrefixes() {
				args = append(args, "--exclude-xattr="+prefix+"*")
			}
			err = r.run(ctx, command{args: args, stdout: messages(new(message), towards(b.bytes))})
		}
		if err == nil {
			host.Checkpoint("restored")
			err = archive.ApplySupplement(ctx, dir, &supplement, b.changingSince(), archive.Options{Note: result.Note})
		}
		if errors.Is(err, backends.ErrNoSpace) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
			return backends.ErrNoSpace.Errorf("the files do not fit in a volume of %s, or the pool's disk is full; give a larger --size: %w", backends.FormatSize(request.Size), err)
		}
		return err
	})
	result.Size = v.Size
	return result, err
}

func (b Backup) changingSince() time.Time {
	if b.Live {
		return b.Taken
	}
	return time.Time{}
}

// withDefaults fills in a request from the backup. The volume stays in its namespace, unless the request names another.
func (b Backup) withDefaults(r engine.Request, isBlock bool) engine.Request {
	r.Size = cmp.Or(r.Size, b.Size)
	if isInline := strings.Contains(r.Name, "/"); !isInline && r.Namespace == "" && r.Claim == "" {
		if r.Namespace = b.Owner; r.Name == b.Volume {
			r.Claim = b.Claim
		}
	}
	if !isBlock {
		return r
	}
	if r.FSType = cmp.Or(r.FSType, b.FSType); r.FSType == "xfs" {
		return r
	}
	// ext4 must be created with enough inodes for the backup, whose own filesystem may have allocated them on demand.
	const usual, least = 16 << 10, 1 << 10
	ratio := b.bytesPerInode
	if needed := r.Size / max(b.entries+b.entries/4, 1); needed < cmp.Or(ratio, usual) {
		ratio = max(needed, least)
	}
	if ratio != 0 {
		r.Options = backends.Values{backends.BytesPerInodeOption.Name: strconv.FormatInt(ratio, 10)}
	}
	return r
}

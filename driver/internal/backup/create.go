package backup

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
)

// lockTimeout is how long a backup waits for the repository's lock. It outlasts the lock of a prune whose node has
// died.
const lockTimeout = 35 * time.Minute

// Request asks for a backup.
type Request struct {
	engine.ReadRequest

	// Claim, if set, is recorded in place of the one in the volume's labels, which may lag behind the cluster.
	Claim string

	// IsScheduled is set for an unattended backup. Such a backup never creates a repository at a local path.
	IsScheduled bool

	// Towards is given the total number of bytes, and returns the function that shows progress, or nil.
	Towards func(total int64) func(done int64)
}

// Created is the report of a backup.
type Created struct {
	Backup
	archive.Contents

	// FilesRead counts the files that were new or had changed. Added is the number of bytes new to the repository,
	// before compression.
	FilesRead int64 `json:"filesRead"`
	Added     int64 `json:"added"`
}

// Print writes the report as text.
func (c Created) Print(w io.Writer) {
	subject, source := "volume "+backends.Quote(c.Volume), "a copy of one instant"
	if c.Claim != "" {
		subject = "claim " + c.Claim
	}
	if c.Live {
		source = "the live volume, so what its pods wrote meanwhile may be there in part"
	}
	commandline.Printf(w, "made backup %s of %s: %s, from %s\n", c.ShortID(), subject, c.Summary(), source)
	c.PrintNotes(w)
}

// Create backs up a volume.
func (r *Repository) Create(ctx context.Context, e *engine.Engine, request Request) (c Created, err error) {
	if namespace, name, _ := strings.Cut(request.Claim, "/"); request.Claim != "" && cmp.Or(engine.CheckName(namespace), engine.CheckName(name)) != nil {
		return c, backends.ErrInvalid.Errorf("%s is not a claim; write NAMESPACE/NAME", backends.Quote(request.Claim))
	}
	// Check the volume first, so that a mistyped name creates no repository. Then check the repository, so that an
	// unreachable one freezes no volume.
	shortCtx, cancel := context.WithTimeout(ctx, r.pool.Timeout)
	defer cancel()
	if s, err := e.Describe(shortCtx, request.Name, false); s.Key == "" {
		return c, err
	}
	node, err := r.node()
	if err != nil {
		return c, err
	}
	earlier, err := r.listOrInit(ctx, request.Name, request.IsScheduled)
	if err != nil {
		return c, err
	}
	supplement, err := memoryFile()
	if err != nil {
		return c, err
	}
	defer supplement.Close()

	c = Created{Backup: Backup{Taken: time.Now().UTC(), Pool: r.pool.Name, run: strings.ToLower(rand.Text())}, Contents: archive.NewContents()}
	if r.pool.Kind.Reach == backends.OwnNode {
		c.Node = node
	}
	err = e.Read(ctx, request.ReadRequest, func(ctx context.Context, files engine.Files) error {
		if err := c.inspect(ctx, files, supplement); err != nil {
			return err
		}
		if c.Claim = cmp.Or(request.Claim, c.Claim); c.isEmpty {
			return nil // restic refuses to back up an empty directory
		}
		summary, err := r.save(ctx, command{dir: files.Dir, args: []string{"--host=" + node, "--tag=" + c.tags(filesTag), c.parentFlag(earlier.complete), "--no-scan", "."}}, request.Towards(c.Bytes))
		c.ID, c.Added, c.FilesRead = summary.SnapshotID, summary.DataAdded, summary.FilesNew+summary.FilesChanged
		return err
	})
	if err != nil {
		return c, err
	}
	// Date the record just before the files, so that restic's "latest" selects the files.
	date := "--time=" + c.Taken.Add(-time.Second).Format(time.DateTime)
	summary, err := r.save(ctx, command{stdin: supplement, args: []string{"--host=" + node, "--tag=" + c.tags(recordTag), date, "--force", "--stdin", "--stdin-filename=" + supplementFile}}, nil)
	c.ID = cmp.Or(c.ID, summary.SnapshotID)
	return c, err
}

// parentFlag returns the flag that names the parent snapshot, whose unchanged files restic need not read. restic would
// not find a parent by itself, since the directory's path differs each time.
func (b Backup) parentFlag(earlier []Backup) string {
	for _, parent := range slices.Backward(earlier) {
		if parent.series() != b.series() || parent.isEmpty {
			continue
		}
		// A write through a memory map may have changed a file without changing its times. So the first backup after
		// the writers have gone reads every file.
		if parent.hasWriters && !b.hasWriters {
			break
		}
		return "--parent=" + parent.ID
	}
	return "--force"
}

// inspect fills in the volume's details, and writes its supplement.
func (c *Created) inspect(ctx context.Context, files engine.Files, supplement io.Writer) error {
	l := files.Volume.Labels
	c.Volume, c.Owner, c.Claim, c.Size, c.FSType, c.bytesPerInode, c.Live = l.Name, l.Owner, l.Claim, files.Volume.Size, l.FSType, l.BytesPerInode, files.IsLive
	if c.instance = cmp.Or(l.Lineage, l.FSID); c.instance == "" {
		var top unix.Statx_t
		if err := unix.Statx(unix.AT_FDCWD, files.Dir, 0, unix.STATX_INO|unix.STATX_BTIME, &top); err != nil {
			return os.NewSyscallError("statx", err)
		}
		c.instance = fmt.Sprintf("%d-%d.%d", top.Ino, top.Btime.Sec, top.Btime.Nsec)
	}
	buffered := bufio.NewWriter(supplement)
	totals, err := archive.WriteSupplement(ctx, files.Dir, buffered, archive.Options{Note: c.Note})
	if err == nil && files.IsLive {
		c.hasWriters, err = archive.HasWriters(ctx, files.Dir)
	}
	c.Entries, c.Bytes, c.entries, c.bytes, c.isEmpty = totals.Entries, totals.Bytes, totals.Entries, totals.Bytes, totals.Entries == 1
	return cmp.Or(err, buffered.Flush())
}

// save runs `restic backup` with the command's arguments.
func (r *Repository) save(ctx context.Context, c command, progress func(done int64)) (summary message, err error) {
	c.args, c.stdout = append([]string{"backup"}, c.args...), messages(&summary, progress)
	var lost string
	c.onStderr = func(text string) {
		if strings.HasPrefix(text, "can not obtain extended attribute") { // restic prints this, and still exits 0
			lost = text
		}
	}
	switch err := r.runLocking(ctx, lockTimeout, c); {
	case err != nil:
		return summary, err
	case lost != "":
		return summary, fmt.Errorf("%w: %s", errIncomplete, lost)
	case summary.SnapshotID == "":
		return summary, errors.New("restic has not said which snapshot it saved")
	}
	return summary, nil
}

// memoryFile returns an anonymous file for the supplement. A pipe would not do: if this process were killed, restic
// would take the truncated input for complete.
func memoryFile() (*os.File, error) {
	fd, err := unix.MemfdCreate(supplementFile, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), supplementFile), nil
}

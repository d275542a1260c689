package backup

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"stowage/backends"
)

// listing holds Stowage's backups in a repository. complete is sorted oldest first.
type listing struct {
	complete []Backup

	// partial holds files that have no record, and records whose files are gone. Each has the ID of its one snapshot.
	partial []Backup

	// damage is set if any snapshot, of any volume, cannot be read.
	damage error
}

// List returns the backups of every pool and node that use the repository, oldest first.
// If some cannot be read, it returns the others together with an error.
func (r *Repository) List(ctx context.Context) ([]Backup, error) {
	l, err := r.list(ctx, "")
	return l.complete, cmp.Or(err, l.damage)
}

// list lists the backups of a volume, or of all if that is empty. It takes no lock, so that it works during a prune,
// and with read-only keys.
func (r *Repository) list(ctx context.Context, volume string) (l listing, err error) {
	var output bytes.Buffer
	c := command{args: []string{"snapshots", "--no-lock"}, stdout: &output, isShort: true, onStderr: func(text string) {
		// restic prints these, and still exits 0.
		if strings.HasPrefix(text, "Ignoring") || strings.HasPrefix(text, "could not load snapshots") {
			l.damage = backends.ErrUnavailable.Errorf("some of the repository's snapshots cannot be read; see `restic check`: %s", text)
		}
	}}
	for _, tags := range []string{filesTag, recordTag} {
		if volume != "" {
			tags += "," + tag("volume", volume)
		}
		c.args = append(c.args, "--tag="+tags)
	}
	if err := r.run(ctx, c); err != nil {
		return l, err
	}
	var snapshots []snapshot
	if err := json.Unmarshal(output.Bytes(), &snapshots); err != nil {
		return l, fmt.Errorf("reading restic's list of snapshots: %w", err)
	}
	l.complete, l.partial = pair(snapshots)
	return l, nil
}

// snapshot is one entry of `restic snapshots`.
type snapshot struct {
	ID   string   `json:"id"`
	Tags []string `json:"tags"`
}

func pair(snapshots []snapshot) (complete, partial []Backup) {
	records, hasFiles := map[string]Backup{}, map[string]bool{}
	var files []Backup
	for _, s := range snapshots {
		b, isOurs := parseTags(s.Tags)
		if b.ID = s.ID; isOurs && slices.Contains(s.Tags, recordTag) {
			records[b.run] = b
		} else if isOurs {
			files, hasFiles[b.run] = append(files, b), true
		}
	}
	for _, b := range files {
		if b.recordID = records[b.run].ID; b.recordID != "" {
			complete = append(complete, b)
		} else {
			partial = append(partial, b)
		}
	}
	for _, b := range records {
		if b.recordID = b.ID; b.isEmpty {
			complete = append(complete, b)
		} else if !hasFiles[b.run] {
			partial = append(partial, b)
		}
	}
	slices.SortFunc(complete, func(a, b Backup) int { return a.Taken.Compare(b.Taken) })
	return complete, partial
}

// WithID returns the one backup whose ID starts with id. subject names the backups' owner in errors.
func WithID(backups []Backup, id, subject string) (Backup, error) {
	const shortest = 4
	if len(id) < shortest || strings.Trim(strings.ToLower(id), "0123456789abcdef") != "" {
		return Backup{}, backends.ErrInvalid.Errorf("%s is not the ID of a backup; give at least its first %d digits, or leave out --id for the newest", backends.Quote(id), shortest)
	}
	found := slices.DeleteFunc(slices.Clone(backups), func(b Backup) bool { return !strings.HasPrefix(b.ID, strings.ToLower(id)) })
	switch len(found) {
	case 0:
		return Backup{}, backends.ErrNotFound.Errorf("%s has no backup %s; `backup ls` shows whose it is", subject, id)
	case 1:
		return found[0], nil
	}
	return Backup{}, backends.ErrInvalid.Errorf("%s has several backups whose ID starts with %s; give more of it", subject, id)
}

// Newest returns the last of the backups, which must be sorted oldest first. It refuses to choose between different
// volumes that have the same name, such as those of a DaemonSet's pods.
func Newest(backups []Backup, subject string) (Backup, error) {
	if len(backups) == 0 {
		return Backup{}, backends.ErrNotFound.Errorf("%s has no backup in the repository; `backup ls` lists them", subject)
	}
	newest := backups[len(backups)-1]
	if IsFuture(newest.Taken, time.Now()) {
		return Backup{}, backends.ErrInvalid.Errorf("backup %s of %s is dated %s, so a clock was or is wrong, and it may not be the newest; choose one with --id",
			newest.ShortID(), subject, newest.Taken.Format(time.RFC3339))
	}
	for _, b := range backups {
		if isSameClaim := b.Claim != "" && b.Claim == newest.Claim; !isSameClaim && (b.Pool != newest.Pool || b.Node != newest.Node) {
			return Backup{}, backends.ErrInvalid.Errorf("%s has backups from %s and from %s; choose one with --id", subject, b.place(), newest.place())
		}
	}
	return newest, nil
}

func (b Backup) place() string {
	if b.Node == "" {
		return "pool " + b.Pool
	}
	return "pool " + b.Pool + " on node " + b.Node
}

// Find returns a volume's backup with the given ID or, if that is empty, its newest. Among volumes of the same name it
// prefers the one in this pool on this node.
func (r *Repository) Find(ctx context.Context, volume, id string) (Backup, error) {
	subject := "volume " + backends.Quote(volume)
	l, err := r.list(ctx, volume)
	if err != nil {
		return Backup{}, err
	}
	if id != "" {
		return WithID(l.complete, id, subject)
	}
	if l.damage != nil {
		return Backup{}, fmt.Errorf("which backup is the newest is not known, so give --id: %w", l.damage)
	}
	node, err := r.node()
	if err != nil {
		return Backup{}, err
	}
	if own := slices.DeleteFunc(slices.Clone(l.complete), func(b Backup) bool { return b.Pool != r.pool.Name || b.Node != "" && b.Node != node }); len(own) > 0 {
		return Newest(own, subject)
	}
	return Newest(l.complete, subject)
}

package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stowage/driver/flex"
	"stowage/driver/internal/backup"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// BackUp makes a backup of a bound claim.
func (c *Cluster) BackUp(ctx context.Context, namespace, claim string, live bool) (created backup.Created, err error) {
	pv, err := c.boundVolume(ctx, namespace, claim)
	if err != nil {
		return created, err
	}
	answers, err := c.askAll(ctx, report.Mounts)
	if err != nil {
		return created, err
	}
	h, err := c.holderOf(pv, answers)
	if err != nil {
		return created, err
	}
	return call[backup.Created](ctx, c, h.node, h.pool.Name, "backup", "create", "-o=json", "--live="+strconv.FormatBool(live), "--claim="+claimOf(pv), "--", h.volume.Name)
}

// BackupList is the report of backup ls.
type BackupList struct {
	Backups []backup.Backup `json:"backups"`

	// Failures say where the list may be incomplete.
	Failures []Failure `json:"failures"`

	// readers has, by a backup's ID, the pools whose repository has it.
	readers map[string][]string
}

// Print writes a table.
func (l BackupList) Print(w io.Writer) { backup.Table(l.Backups).Print(w) }

// Err says where the list may be incomplete.
func (l BackupList) Err() error { return Listing{Failures: l.Failures}.Err() }

// Backups returns those of a namespace's claims and volumes, oldest first. Given no namespace, it returns them all.
func (c *Cluster) Backups(ctx context.Context, namespace string) (BackupList, error) {
	answers, err := c.askAll(ctx, report.Mounts)
	if err := cmp.Or(err, c.checkPoolExists(answers)); err != nil {
		return BackupList{}, err
	}
	l, err := c.listBackups(ctx, answers)
	l.Backups = slices.DeleteFunc(l.Backups, func(b backup.Backup) bool {
		owner, _, _ := strings.Cut(cmp.Or(b.Claim, b.Owner), "/")
		return namespace != "" && owner != namespace
	})
	return l, err
}

// listBackups needs only one node for each pool, and so not the one that made a backup.
func (c *Cluster) listBackups(ctx context.Context, answers []answer) (BackupList, error) {
	l, hasRepository := BackupList{Backups: []backup.Backup{}, Failures: []Failure{}, readers: map[string][]string{}}, false
	for _, name := range slices.Sorted(maps.Keys(c.pools)) {
		p, err := pool.Parse([]byte(c.pools[name]))
		if err != nil || p.Backup == nil || !c.looksAtPool(name) {
			continue
		}
		hasRepository = true
		found, failures := c.backupsOfPool(ctx, name, backup.IsLocal(p.Backup.Repository), answers)
		l.Failures = append(l.Failures, failures...)
		for _, b := range found {
			if l.readers[b.ID] = append(l.readers[b.ID], name); len(l.readers[b.ID]) == 1 {
				l.Backups = append(l.Backups, b)
			}
		}
	}
	if !hasRepository {
		return l, fmt.Errorf("there is no repository in %s; add backup to the pool's settings", cmp.Or(c.Pool, "any pool"))
	}
	slices.SortStableFunc(l.Backups, func(a, b backup.Backup) int { return a.Taken.Compare(b.Taken) })
	return l, ctx.Err()
}

// backupsOfPool tries a few nodes, since one may lack restic, or a way to the repository.
func (c *Cluster) backupsOfPool(ctx context.Context, name string, isLocal bool, answers []answer) (_ []backup.Backup, failures []Failure) {
	const attempts = 3
	isMissing := false
	for _, a := range answers {
		if len(failures) == attempts || !slices.ContainsFunc(a.Pools, func(p report.Pool) bool { return p.Name == name && p.Installed }) {
			continue
		}
		brief, cancel := context.WithTimeout(ctx, c.Timeout)
		var stdout bytes.Buffer
		complaint, runErr := c.runDriver(brief, a.name, name, []string{"backup", "ls", "-o=json"}, &stdout)
		found, err := decode[[]backup.Backup](a.name, name, stdout.Bytes(), complaint, runErr)
		if err != nil && errors.Is(brief.Err(), context.DeadlineExceeded) {
			err = errors.New("the repository did not answer in time; --timeout gives it longer")
		}
		cancel()
		// The first backup makes the repository. A path may lead to it on another node.
		if r, _ := errors.AsType[refusal](err); r.code == flex.NotFound && isLocal {
			isMissing = true
			continue
		} else if err == nil || r.code == flex.NotFound {
			return found, nil
		}
		failures = append(failures, Failure{a.name, name, err.Error()})
		// One damaged snapshot must not keep the others from being restored.
		if json.Unmarshal(stdout.Bytes(), &found) == nil {
			return found, failures
		}
	}
	if isMissing {
		return nil, append(failures, failuresIn(answers)...)
	}
	if len(failures) == 0 {
		failures = append(failuresIn(answers), Failure{cmp.Or(c.Node, "any"), name, "no node that answers has the pool"})
	}
	return nil, failures
}

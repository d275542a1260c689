package protect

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
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// BackUp backs up a bound claim.
func BackUp(ctx context.Context, c *cluster.Cluster, namespace, claim string, live bool) (created backup.Created, err error) {
	pv, h, err := c.LocateClaim(ctx, namespace, claim)
	if err != nil {
		return created, err
	}
	return cluster.Call[backup.Created](ctx, c, h.Node, h.Pool.Name, "backup", "create", "-o=json", "--live="+strconv.FormatBool(live), "--claim="+cluster.ClaimOf(pv), "--", h.Volume.Name)
}

// BackupList is the report of backup ls.
type BackupList struct {
	Backups []backup.Backup `json:"backups"`

	// Failures say where the list may be incomplete.
	Failures []cluster.Failure `json:"failures"`

	// readers maps a backup's ID to the pools whose repository holds it.
	readers map[string][]string
}

// Print writes a table.
func (l BackupList) Print(w io.Writer) { backup.Table(l.Backups).Print(w) }

// Err returns an error if the list may be incomplete.
func (l BackupList) Err() error { return cluster.Incomplete(l.Failures) }

// Backups returns the backups of a namespace's claims and inline volumes, oldest first. If namespace is empty, it
// returns all backups.
func Backups(ctx context.Context, c *cluster.Cluster, namespace string) (BackupList, error) {
	reports, err := c.QueryNodes(ctx, report.Mounts)
	if err := cmp.Or(err, c.CheckPoolExists(reports)); err != nil {
		return BackupList{}, err
	}
	l, err := listBackups(ctx, c, reports)
	l.Backups = slices.DeleteFunc(l.Backups, func(b backup.Backup) bool {
		owner, _, _ := strings.Cut(cmp.Or(b.Claim, b.Owner), "/")
		return namespace != "" && owner != namespace
	})
	return l, err
}

// listBackups lists each pool's repository. Any one node with the pool can do that, so the node that made a backup need
// not exist any more.
func listBackups(ctx context.Context, c *cluster.Cluster, reports []cluster.NodeResult) (BackupList, error) {
	l, hasRepository := BackupList{Backups: []backup.Backup{}, Failures: []cluster.Failure{}, readers: map[string][]string{}}, false
	for _, name := range slices.Sorted(maps.Keys(c.Pools)) {
		p, err := pool.Parse([]byte(c.Pools[name]))
		if err != nil || p.Backup == nil || !c.IncludesPool(name) {
			continue
		}
		hasRepository = true
		found, failures := backupsOfPool(ctx, c, name, backup.IsLocal(p.Backup.Repository), reports)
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

// backupsOfPool lists one pool's repository. It tries a few nodes, since one may lack restic or be unable to reach the
// repository.
func backupsOfPool(ctx context.Context, c *cluster.Cluster, name string, isLocal bool, reports []cluster.NodeResult) (_ []backup.Backup, failures []cluster.Failure) {
	const attempts = 3
	isMissing := false
	for _, a := range reports {
		if len(failures) == attempts || !slices.ContainsFunc(a.Pools, func(p report.Pool) bool { return p.Name == name && p.Installed }) {
			continue
		}
		shortCtx, cancel := context.WithTimeout(ctx, c.Timeout)
		var stdout bytes.Buffer
		errorOutput, runErr := c.RunDriver(shortCtx, a.Name, name, []string{"backup", "ls", "-o=json"}, &stdout)
		found, err := cluster.Decode[[]backup.Backup](a.Name, name, stdout.Bytes(), errorOutput, runErr)
		if err != nil && errors.Is(shortCtx.Err(), context.DeadlineExceeded) {
			err = errors.New("the repository did not answer in time; --timeout gives it longer")
		}
		cancel()
		// The repository does not exist before the first backup. If it is a local path, though, another node may have
		// it.
		if cluster.HasCode(err, flex.NotFound) && isLocal {
			isMissing = true
			continue
		} else if err == nil || cluster.HasCode(err, flex.NotFound) {
			return found, nil
		}
		failures = append(failures, cluster.Failure{Node: a.Name, Pool: name, Error: err.Error()})
		// Use a partial list: one damaged restic snapshot must not stop the others from being restored.
		if json.Unmarshal(stdout.Bytes(), &found) == nil {
			return found, failures
		}
	}
	if isMissing {
		return nil, append(failures, cluster.FailuresIn(reports)...)
	}
	if len(failures) == 0 {
		failures = append(cluster.FailuresIn(reports), cluster.Failure{Node: cmp.Or(c.Node, "any"), Pool: name, Error: "no node that answers has the pool"})
	}
	return nil, failures
}

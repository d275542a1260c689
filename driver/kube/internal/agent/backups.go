package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/backup"
	"stowage/driver/pool"
)

// backupTimeout limits one backup or prune. They run one at a time, so one that hung would otherwise block all of the
// node's later backups.
const backupTimeout = 24 * time.Hour

// poolBackups holds the backup schedule of one pool on this node.
type poolBackups struct {
	*provisioner
	schedule
	targets []backupTarget

	// volumesListed and backupsListed are when the driver was last asked for its volumes and for its backups.
	volumesListed, backupsListed time.Time
}

// runBackups runs the scheduled backups and prunes of all pools, one at a time, until ctx ends.
func (a *agent) runBackups(ctx context.Context) {
	var pools []*poolBackups
	for _, p := range a.pools {
		if p.installer != nil {
			pools = append(pools, &poolBackups{provisioner: p, schedule: newSchedule(a.Node + "/" + p.pool.Name)})
		}
	}
	for ctx.Err() == nil {
		// Run the task with the earliest due time, so that none is starved on a node that cannot keep up.
		next, run := time.Now().Add(retryPeriod), func() {}
		for _, b := range pools {
			if !b.refresh(ctx) {
				continue
			}
			for _, d := range b.targets {
				if due := b.due(d.volume); !d.isBlocked && due.Before(next) {
					next, run = due, func() { b.backUp(ctx, d.volume) }
				}
			}
			if due := b.pruneDue(); (b.isNodeLocal() && len(b.targets) > 0 || b.leading.Load()) && due.Before(next) {
				next, run = due, func() { b.prune(ctx) }
			}
		}
		if sleep(ctx, time.Until(next), nil); ctx.Err() == nil {
			run()
		}
	}
}

// refresh reloads the pool's backup settings and, if they are stale, its targets. It reports whether the pool has
// scheduled backups on this node.
func (b *poolBackups) refresh(ctx context.Context) bool {
	spec, err := pool.Load(b.installer.file)
	if err == nil && spec.Backup != nil {
		b.every = spec.Backup.Every
	} else if err == nil {
		b.every = 0
	}
	if b.every == 0 || b.currentState().executable == "" {
		b.setTargets(nil)
		b.metrics.backupInterval.DeleteLabelValues(b.pool.Name)
		return false
	}
	b.metrics.backupInterval.WithLabelValues(b.pool.Name).Set(b.every.Seconds())
	if time.Since(b.volumesListed) > min(b.every, housekeepingPeriod) {
		b.refreshTargets(ctx)
	}
	return true
}

// refreshTargets works out which volumes this node should back up. If the driver does not answer it keeps the previous
// targets, so that the metrics behind the backup alert do not disappear.
func (b *poolBackups) refreshTargets(ctx context.Context) {
	b.volumesListed = time.Now()
	volumes, err := runDriver[[]volumeUsage](ctx, b.provisioner, "ls", "--quick", "-o=json")
	if err != nil && len(volumes) == 0 {
		return // housekeeping reports it
	}
	hasSnapshots := false
	if b.pool.Reach == backends.OneNode && b.leading.Load() {
		df, _ := runDriver[struct{ Snapshots bool }](ctx, b.provisioner, "df", "-o=json") // after an error, assume none, so that no idle disk is attached
		hasSnapshots = df.Snapshots
	}
	var targets []backupTarget
	for _, v := range volumes {
		if d, isWanted := b.targetFor(v.listedVolume); isWanted && v.isBackedUpHere(b.pool.Reach, b.leading.Load(), hasSnapshots) {
			targets = append(targets, d)
		}
	}
	// Read the repository again when there is a new target. It may have been backed up by another node, by hand, or
	// before this agent restarted.
	isStale := time.Since(b.backupsListed) > time.Hour || slices.ContainsFunc(targets, func(d backupTarget) bool { return !slices.Contains(b.targets, d) })
	if b.setTargets(targets); len(targets) > 0 && isStale {
		b.loadLastBackups(ctx)
	}
}

func (b *poolBackups) setTargets(targets []backupTarget) {
	var volumes []string
	for _, d := range targets {
		volumes = append(volumes, d.volume)
	}
	b.track(volumes, time.Now())
	for _, d := range targets {
		b.setLastBackupMetric(d)
	}
	for _, was := range b.targets {
		if !slices.ContainsFunc(targets, func(d backupTarget) bool { return d.volume == was.volume && d.claim == was.claim }) {
			b.metrics.lastBackup.Delete(b.labelsOf(was))
		}
	}
	b.targets = targets
}

func (b *poolBackups) labelsOf(d backupTarget) prometheus.Labels {
	return prometheus.Labels{"pool": b.pool.Name, "volume": d.volume, "claim": d.claim}
}

func (b *poolBackups) setLastBackupMetric(d backupTarget) {
	b.metrics.lastBackup.With(b.labelsOf(d)).Set(float64(max(b.last[d.volume].Unix(), 0)))
}

// loadLastBackups reads the time of each volume's latest backup from the repository. It does not report a failure,
// because the next backup meets the same one and reports it.
func (b *poolBackups) loadLastBackups(ctx context.Context) {
	found, err := runBackup[[]backup.Backup](ctx, b.provisioner, callTimeout, "ls")
	if err == nil {
		b.backupsListed = time.Now()
	}
	for _, f := range found {
		if f.Pool == b.pool.Name && cmp.Or(f.Node, b.Node) == b.Node && f.Taken.After(b.last[f.Volume]) && f.Taken.Before(time.Now()) {
			b.last[f.Volume] = f.Taken
		}
	}
	b.setTargets(b.targets)
}

func (b *poolBackups) backUp(ctx context.Context, volume string) {
	// Refresh first: the volume's claim may just have opted out, or its pod may have moved to another node.
	b.refreshTargets(ctx)
	i := slices.IndexFunc(b.targets, func(d backupTarget) bool { return d.volume == volume && !d.isBlocked })
	if i < 0 || b.due(volume).After(time.Now()) {
		return
	}
	d := b.targets[i]
	args := []string{fmt.Sprint("--live=", d.isLive), "--scheduled"}
	if d.claim != "" {
		args = append(args, "--claim="+d.claim)
	}
	created, err := runBackup[backup.Created](ctx, b.provisioner, backupTimeout, "create", append(args, "--", volume)...)
	if err == nil {
		klog.Infof("Made backup %s of volume %s in pool %s", created.ShortID(), volume, b.pool.Name)
		b.last[volume] = created.Taken
		b.setLastBackupMetric(d)
		return
	}
	if b.failed(volume, time.Now()); ctx.Err() != nil {
		return
	}
	b.metrics.backupFailures.WithLabelValues(b.pool.Name, "create").Inc()
	message := b.forKubectl(fmt.Sprintf("volume %s of pool %q was not backed up: %v", volume, b.pool.Name, err))
	if b.Client != nil {
		if claim := b.caches.claim(d.claim); claim != nil {
			b.warn(claimReference(claim), claim.UID, "BackupFailed", message)
			return
		}
	}
	b.warnNode("BackupFailed", message)
}

func (b *poolBackups) prune(ctx context.Context) {
	reply, err := runBackup[flex.Reply](ctx, b.provisioner, backupTimeout, "prune")
	// NotFound is not a failure: the repository does not exist before the first backup.
	if b.pruned = time.Now(); err != nil && ctx.Err() == nil && reply.Code != flex.NotFound {
		b.metrics.backupFailures.WithLabelValues(b.pool.Name, "prune").Inc()
		b.warnNode("BackupPruneFailed", b.forKubectl(fmt.Sprintf("the old backups of pool %q were not removed: %v", b.pool.Name, err)))
	}
}

// runBackup runs one of the driver's backup commands on the installed pool. It executes the image's full build, so that
// the driver installed for the kubelet can remain the lite build, which has no backup commands.
func runBackup[Answer any](ctx context.Context, p *provisioner, limit time.Duration, command string, args ...string) (answer Answer, err error) {
	program, err := os.Open(filepath.Join(p.DaemonSet.Programs, "stowage"))
	if err != nil {
		return answer, err
	}
	defer program.Close()
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("it was stopped after %s", limit))
	defer cancel()
	installed := filepath.Join(filepath.Dir(p.currentState().executable), pool.FileName)
	cmd := Command(ctx, p.Root, "/proc/self/fd/3", append([]string{"--pool=" + installed, "backup", command, "-o=json"}, args...)...)
	cmd.ExtraFiles = []*os.File{program}
	if answer, err = RunJSON[Answer](cmd); err != nil {
		err = errors.Join(context.Cause(ctx), err)
	}
	return answer, err
}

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

// backupTimeout is a backstop, so that one which hangs does not end a node's backups for good.
const backupTimeout = 24 * time.Hour

// poolBackups is one pool's part of the node's backups.
type poolBackups struct {
	*provisioner
	schedule
	duties []duty

	// surveyed and listed are when the driver was last asked for the volumes, and for the backups.
	surveyed, listed time.Time
}

// keepBackups runs the backups and the retention of all pools, one call at a time.
func (a *agent) keepBackups(ctx context.Context) {
	var pools []*poolBackups
	for _, p := range a.pools {
		if p.installer != nil {
			pools = append(pools, &poolBackups{provisioner: p, schedule: newSchedule(a.Node + "/" + p.pool.Name)})
		}
	}
	for ctx.Err() == nil {
		// Whatever has waited longest goes first, so none is starved on a node that cannot keep up.
		next, run := time.Now().Add(retryPeriod), func() {}
		for _, b := range pools {
			if !b.look(ctx) {
				continue
			}
			for _, d := range b.duties {
				if due := b.due(d.volume); !d.isBlocked && due.Before(next) {
					next, run = due, func() { b.backUp(ctx, d.volume) }
				}
			}
			if due := b.pruneDue(); (b.isNodeLocal() && len(b.duties) > 0 || b.leading.Load()) && due.Before(next) {
				next, run = due, func() { b.prune(ctx) }
			}
		}
		if sleep(ctx, time.Until(next), nil); ctx.Err() == nil {
			run()
		}
	}
}

// look brings the pool's settings and duties up to date, and reports whether it has a schedule here.
func (b *poolBackups) look(ctx context.Context) bool {
	spec, err := pool.Load(b.installer.file)
	if err == nil && spec.Backup != nil {
		b.every = spec.Backup.Every
	} else if err == nil {
		b.every = 0
	}
	if b.every == 0 || b.now().executable == "" {
		b.setDuties(nil)
		b.metrics.backupInterval.DeleteLabelValues(b.pool.Name)
		return false
	}
	b.metrics.backupInterval.WithLabelValues(b.pool.Name).Set(b.every.Seconds())
	if time.Since(b.surveyed) > min(b.every, housekeepingPeriod) {
		b.survey(ctx)
	}
	return true
}

// survey keeps what it knew if the driver does not answer, so that the alert still has its metrics.
func (b *poolBackups) survey(ctx context.Context) {
	b.surveyed = time.Now()
	volumes, err := ask[[]heldVolume](ctx, b.provisioner, "ls", "--quick", "-o=json")
	if err != nil && len(volumes) == 0 {
		return // housekeeping reports it
	}
	hasSnapshots := false
	if b.pool.Reach == backends.OneNode && b.leading.Load() {
		df, _ := ask[struct{ Snapshots bool }](ctx, b.provisioner, "df", "-o=json") // in doubt, no disk is attached
		hasSnapshots = df.Snapshots
	}
	var duties []duty
	for _, v := range volumes {
		if d, isWanted := b.dutyFor(v.listedVolume); isWanted && v.fallsTo(b.pool.Reach, b.leading.Load(), hasSnapshots) {
			duties = append(duties, d)
		}
	}
	// A volume that is new here may have been backed up by another node, by hand, or before a restart.
	isStale := time.Since(b.listed) > time.Hour || slices.ContainsFunc(duties, func(d duty) bool { return !slices.Contains(b.duties, d) })
	if b.setDuties(duties); len(duties) > 0 && isStale {
		b.learnLast(ctx)
	}
}

func (b *poolBackups) setDuties(duties []duty) {
	var volumes []string
	for _, d := range duties {
		volumes = append(volumes, d.volume)
	}
	b.track(volumes, time.Now())
	for _, d := range duties {
		b.show(d)
	}
	for _, was := range b.duties {
		if !slices.ContainsFunc(duties, func(d duty) bool { return d.volume == was.volume && d.claim == was.claim }) {
			b.metrics.lastBackup.Delete(b.labelsOf(was))
		}
	}
	b.duties = duties
}

func (b *poolBackups) labelsOf(d duty) prometheus.Labels {
	return prometheus.Labels{"pool": b.pool.Name, "volume": d.volume, "claim": d.claim}
}

func (b *poolBackups) show(d duty) {
	b.metrics.lastBackup.With(b.labelsOf(d)).Set(float64(max(b.last[d.volume].Unix(), 0)))
}

// learnLast says nothing of a failure, which the next backup meets too.
func (b *poolBackups) learnLast(ctx context.Context) {
	found, err := runBackup[[]backup.Backup](ctx, b.provisioner, callTimeout, "ls")
	if err == nil {
		b.listed = time.Now()
	}
	for _, f := range found {
		if f.Pool == b.pool.Name && cmp.Or(f.Node, b.Node) == b.Node && f.Taken.After(b.last[f.Volume]) && f.Taken.Before(time.Now()) {
			b.last[f.Volume] = f.Taken
		}
	}
	b.setDuties(b.duties)
}

func (b *poolBackups) backUp(ctx context.Context, volume string) {
	// Its claim may just have opted out, or its pod have moved.
	b.survey(ctx)
	i := slices.IndexFunc(b.duties, func(d duty) bool { return d.volume == volume && !d.isBlocked })
	if i < 0 || b.due(volume).After(time.Now()) {
		return
	}
	d := b.duties[i]
	args := []string{fmt.Sprint("--live=", d.isLive), "--scheduled"}
	if d.claim != "" {
		args = append(args, "--claim="+d.claim)
	}
	created, err := runBackup[backup.Created](ctx, b.provisioner, backupTimeout, "create", append(args, "--", volume)...)
	if err == nil {
		klog.Infof("Made backup %s of volume %s in pool %s", created.ShortID(), volume, b.pool.Name)
		b.last[volume] = created.Taken
		b.show(d)
		return
	}
	if b.failed(volume, time.Now()); ctx.Err() != nil {
		return
	}
	b.metrics.backupFailures.WithLabelValues(b.pool.Name, "create").Inc()
	message := b.advise(fmt.Sprintf("volume %s of pool %q was not backed up: %v", volume, b.pool.Name, err))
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
	// Before the first backup there is no repository.
	if b.pruned = time.Now(); err != nil && ctx.Err() == nil && reply.Code != flex.NotFound {
		b.metrics.backupFailures.WithLabelValues(b.pool.Name, "prune").Inc()
		b.warnNode("BackupPruneFailed", b.advise(fmt.Sprintf("the old backups of pool %q were not removed: %v", b.pool.Name, err)))
	}
}

// runBackup runs one of the driver's backup commands on the installed pool. It uses the
// image's full build, so that the kubelet's calls can go on using the lite one, which has none.
func runBackup[Answer any](ctx context.Context, p *provisioner, limit time.Duration, command string, args ...string) (answer Answer, err error) {
	program, err := os.Open(filepath.Join(p.DaemonSet.Programs, "stowage"))
	if err != nil {
		return answer, err
	}
	defer program.Close()
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("it was stopped after %s", limit))
	defer cancel()
	installed := filepath.Join(filepath.Dir(p.now().executable), pool.FileName)
	cmd := Command(ctx, p.Root, "/proc/self/fd/3", append([]string{"--pool=" + installed, "backup", command, "-o=json"}, args...)...)
	cmd.ExtraFiles = []*os.File{program}
	if answer, err = Ask[Answer](cmd); err != nil {
		err = errors.Join(context.Cause(ctx), err)
	}
	return answer, err
}

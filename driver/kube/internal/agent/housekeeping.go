package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"

	"stowage/backends"
)

const housekeepingPeriod = 5 * time.Minute

// runHousekeeping is the loop for a pool's periodic and possibly slow work: gc, doctor and finding orphans.
// Provisioning never waits for it.
func (p *provisioner) runHousekeeping(ctx context.Context) {
	for ctx.Err() == nil {
		if woken := sleep(ctx, housekeepingPeriod, p.housekeepNow); !woken {
			p.resync()
		}
		err := p.currentState().installErr
		if p.currentState().executable != "" {
			err = errors.Join(err, p.housekeep(ctx))
		}
		if err != nil && ctx.Err() == nil {
			p.metrics.failures.WithLabelValues(p.pool.Name).Inc()
			p.warnNode("HousekeepingFailed", p.forKubectl(err.Error()))
		}
		debug.FreeOSMemory()
	}
}

func (p *provisioner) housekeep(ctx context.Context) error {
	var upkeepErr error
	if p.Upkeep != nil {
		upkeepErr = p.Upkeep(ctx)
	}
	_, gcErr := runDriver[json.RawMessage](ctx, p, "gc", "-o=json")
	// Only the leader checks a shared pool, so that its servers are not asked by every node.
	if !p.isNodeLocal() && !p.leading.Load() {
		p.metrics.forgetCounts(p.pool.Name)
		p.update(func(s *state) { s.hasFault = false })
		return errors.Join(upkeepErr, gcErr)
	}
	return errors.Join(upkeepErr, gcErr, p.reportFaults(ctx), p.reportOrphans(ctx))
}

// reportFaults runs doctor, and records an event for each of the first few faults that it finds.
func (p *provisioner) reportFaults(ctx context.Context) error {
	const maxEvents = 5
	args := []string{"doctor", "-o=json"}
	if p.installer != nil {
		args = append(args, "--plugin-dir="+filepath.Dir(filepath.Dir(p.currentState().executable)))
	}
	diagnosis, err := runDriver[struct{ Findings []backends.Finding }](ctx, p, args...)
	faults := slices.DeleteFunc(diagnosis.Findings, func(f backends.Finding) bool { return f.Severity != backends.Fault })
	p.update(func(s *state) { s.hasFault = err != nil })
	if len(faults) == 0 || ctx.Err() != nil {
		return err
	}
	for _, f := range faults[:min(len(faults), maxEvents)] {
		p.warnNode("PoolUnhealthy", p.forKubectl(fmt.Sprintf("pool %q: %s: %s; to repair it, %s", p.pool.Name, f.Subject, f.Problem, f.Remedy)))
	}
	return nil
}

// reportOrphans records an event for each orphaned volume. It lists the volumes twice, because one that is being
// created or deleted looks like an orphan for a moment.
func (p *provisioner) reportOrphans(ctx context.Context) error {
	const timeout = 10 * time.Second
	brief, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	canTell := p.Client != nil && cache.WaitForCacheSync(brief.Done(), p.caches.synced)
	listOrphans := func() (orphans []listedVolume, err error) {
		volumes, err := p.list(ctx)
		p.metrics.volumes.WithLabelValues(p.pool.Name).Set(float64(len(volumes)))
		return slices.DeleteFunc(volumes, func(v listedVolume) bool { return !canTell || !p.isOrphan(v) }), err
	}
	orphans, err := listOrphans()
	if len(orphans) > 0 {
		sleep(ctx, settleTime, nil)
		var again []listedVolume
		again, err = listOrphans()
		orphans = slices.DeleteFunc(orphans, func(v listedVolume) bool { return !slices.Contains(again, v) })
	}
	p.metrics.orphans.WithLabelValues(p.pool.Name).Set(float64(len(orphans)))
	for _, v := range orphans {
		p.warnNode("OrphanedVolume", p.forKubectl(fmt.Sprintf("volume %s, made for claim %s, has no PersistentVolume; it is kept until you run `stowage --pool %s rm %[1]s` for node %[4]s",
			v.Name, v.Claim, p.pool.Name, p.Node)))
	}
	return err
}

func (p *provisioner) isOrphan(v listedVolume) bool {
	return p.caches.volume(v.Name) == nil && IsOrphan(v.Name, v.Claim, p.caches.claim(v.Claim)) && p.pvOfVolume(v.Name) == nil
}

// IsOrphan reports whether a volume that has no PV was created for a claim that is no longer waiting for it. claim is
// the claim now named claimName, or nil if there is none. An orphan may hold data, so it is reported but never deleted.
func IsOrphan(name, claimName string, claim *corev1.PersistentVolumeClaim) bool {
	// During `kubectl stowage convert`, a claim names its volume while that briefly has no PV.
	isAwaited := claim != nil && (claim.Spec.VolumeName == name || claim.Spec.VolumeName == "" && strings.Contains(name, string(claim.UID)))
	return claimName != "" && !isAwaited
}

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

// keepHouse does what is periodic and may be slow. None of it is in the way of a claim.
func (p *provisioner) keepHouse(ctx context.Context) {
	for ctx.Err() == nil {
		if woken := sleep(ctx, housekeepingPeriod, p.tidy); !woken {
			p.replay()
		}
		err := p.now().installErr
		if p.now().executable != "" {
			err = errors.Join(err, p.tidyUp(ctx))
		}
		if err != nil && ctx.Err() == nil {
			p.metrics.failures.WithLabelValues(p.pool.Name).Inc()
			p.warnNode("HousekeepingFailed", p.advise(err.Error()))
		}
		debug.FreeOSMemory()
	}
}

func (p *provisioner) tidyUp(ctx context.Context) error {
	var upkeepErr error
	if p.Upkeep != nil {
		upkeepErr = p.Upkeep(ctx)
	}
	_, gcErr := ask[json.RawMessage](ctx, p, "gc", "-o=json")
	// One node is enough to ask a shared pool's servers.
	if !p.isNodeLocal() && !p.leading.Load() {
		p.metrics.forgetCounts(p.pool.Name)
		p.update(func(s *state) { s.hasFault = false })
		return errors.Join(upkeepErr, gcErr)
	}
	return errors.Join(upkeepErr, gcErr, p.reportFaults(ctx), p.reportOrphans(ctx))
}

// reportFaults runs doctor, and makes an event of each of its first few faults.
func (p *provisioner) reportFaults(ctx context.Context) error {
	const mostEvents = 5
	args := []string{"doctor", "-o=json"}
	if p.installer != nil {
		args = append(args, "--plugin-dir="+filepath.Dir(filepath.Dir(p.now().executable)))
	}
	diagnosis, err := ask[struct{ Findings []backends.Finding }](ctx, p, args...)
	faults := slices.DeleteFunc(diagnosis.Findings, func(f backends.Finding) bool { return f.Severity != backends.Fault })
	p.update(func(s *state) { s.hasFault = err != nil })
	if len(faults) == 0 || ctx.Err() != nil {
		return err
	}
	for _, f := range faults[:min(len(faults), mostEvents)] {
		p.warnNode("PoolUnhealthy", p.advise(fmt.Sprintf("pool %q: %s: %s; to mend it, %s", p.pool.Name, f.Subject, f.Problem, f.Remedy)))
	}
	return nil
}

// reportOrphans looks twice, since a volume that is coming or going looks like one for a moment.
func (p *provisioner) reportOrphans(ctx context.Context) error {
	const patience = 10 * time.Second
	brief, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	canTell := p.Client != nil && cache.WaitForCacheSync(brief.Done(), p.caches.synced)
	look := func() (orphans []listedVolume, err error) {
		volumes, err := p.list(ctx)
		p.metrics.volumes.WithLabelValues(p.pool.Name).Set(float64(len(volumes)))
		return slices.DeleteFunc(volumes, func(v listedVolume) bool { return !canTell || !p.isOrphan(v) }), err
	}
	orphans, err := look()
	if len(orphans) > 0 {
		sleep(ctx, settleTime, nil)
		var again []listedVolume
		again, err = look()
		orphans = slices.DeleteFunc(orphans, func(v listedVolume) bool { return !slices.Contains(again, v) })
	}
	p.metrics.orphans.WithLabelValues(p.pool.Name).Set(float64(len(orphans)))
	for _, v := range orphans {
		p.warnNode("OrphanedVolume", p.advise(fmt.Sprintf("volume %s, made for claim %s, has no PersistentVolume; it is kept until you run `stowage --pool %s rm %[1]s` for node %[4]s",
			v.Name, v.Claim, p.pool.Name, p.Node)))
	}
	return err
}

func (p *provisioner) isOrphan(v listedVolume) bool {
	return p.caches.volume(v.Name) == nil && IsOrphan(v.Name, v.Claim, p.caches.claim(v.Claim)) && p.volumeCalled(v.Name) == nil
}

// IsOrphan is for a volume with no PV. It is true of one that was made for a claim which no longer
// waits for it. claim has that claim's name, and may be nil. An orphan may hold data, so it is only ever reported.
func IsOrphan(name, claimName string, claim *corev1.PersistentVolumeClaim) bool {
	// A claim that is being converted names its volume while that has no PV.
	isAwaited := claim != nil && (claim.Spec.VolumeName == name || claim.Spec.VolumeName == "" && strings.Contains(name, string(claim.UID)))
	return claimName != "" && !isAwaited
}

package agent

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// A pool's space is measured every measurePeriod, and settleTime after a volume is created or deleted.
	measurePeriod = time.Minute
	settleTime    = 2 * time.Second

	// retryPeriod is how soon a pool with a problem is checked again.
	retryPeriod = 15 * time.Second
)

// poolSpace is the output of the driver's df.
type poolSpace struct {
	Total   int64  `json:"total"`
	Free    int64  `json:"free"`
	Largest int64  `json:"largest"`
	Device  string `json:"device"`
	Problem string `json:"problem"`

	ThinData     float64 `json:"thinData"`
	ThinMetadata float64 `json:"thinMetadata"`
}

// monitor is the loop that keeps the pool's driver installed, and its state up to date.
func (p *provisioner) monitor(ctx context.Context) {
	var lastSelection selection
	var nextInstall time.Time
	for ctx.Err() == nil {
		was := p.currentState()
		// Reinstall even a healthy driver periodically, to pick up a changed Secret.
		if c := p.selection(); p.installer != nil && (c != lastSelection || time.Now().After(nextInstall)) {
			executable, isSelected, err := p.installer.sync(ctx, c)
			p.update(func(s *state) { s.executable, s.selected, s.installErr = executable, isSelected, err })
			// Retry soon after a failure, and also after `kubectl stowage uninstall`: the pool comes back if the
			// manifests are applied again.
			if lastSelection, nextInstall = c, time.Now().Add(housekeepingPeriod); err != nil || c == nodeSelected && !isSelected {
				nextInstall = time.Now().Add(retryPeriod)
			}
		}
		space, err := p.measure(ctx)
		if ctx.Err() != nil {
			return
		}
		// Until the node's labels are known, the pool is not checked. A claim for this node then waits instead of being
		// rescheduled.
		isSettled := p.installer == nil || lastSelection != selectionUnknown
		p.update(func(s *state) { s.space, s.diskErr, s.checked = space, err, isSettled })
		p.announce(was, p.currentState())

		period := measurePeriod
		if p.currentState().problem() != nil {
			period = retryPeriod
		}
		sleep(ctx, settleTime, nil)
		sleep(ctx, period-settleTime, p.recheck)
	}
}

func (p *provisioner) selection() selection {
	switch node := p.node.Load(); {
	case len(p.nodes) == 0 || node != nil && p.nodes.Match(node.Labels):
		return nodeSelected
	case node == nil:
		return selectionUnknown
	}
	return nodeNotSelected
}

func (p *provisioner) measure(ctx context.Context) (poolSpace, error) {
	if !p.isNodeLocal() || p.currentState().executable == "" {
		return poolSpace{}, nil
	}
	space, err := runDriver[poolSpace](ctx, p, "df", "-o=json")
	if err == nil && space.Problem != "" {
		err = errors.New(space.Problem)
	}
	space.Largest = max(space.Largest, space.Free) // older drivers do not report Largest
	return space, err
}

// announce reports a change of state in events, and wakes the pool's other loops.
func (p *provisioner) announce(was, now state) {
	p.capacity.changed.send()
	if err := now.problem(); err != nil {
		p.warnNode("PoolUnavailable", p.forKubectl(fmt.Sprintf("pool %q takes no new volumes on this node: %v", p.pool.Name, err)))
	} else if was.problem() != nil {
		p.recordNodeEvent("PoolAvailable", fmt.Sprintf("pool %q is available again", p.pool.Name))
	}
	if was.checked != now.checked || was.selected != now.selected || was.executable != now.executable || fmt.Sprint(was.problem()) != fmt.Sprint(now.problem()) {
		p.statusChanged.send()
		p.housekeepNow.send()
		p.reregister.send()
		p.resync()
	}
}

// noteSpaceChanged makes every node-local pool measure its space again, since several may share a filesystem.
func (a *agent) noteSpaceChanged() {
	for _, p := range a.pools {
		if p.isNodeLocal() {
			p.recheck.send()
		}
	}
}

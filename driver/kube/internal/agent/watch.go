package agent

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// Space is measured this often, and soon after each volume comes or goes.
	measurePeriod = time.Minute
	settleTime    = 2 * time.Second

	// retryPeriod is how soon a pool with a problem is tried again.
	retryPeriod = 15 * time.Second
)

// poolSpace is the driver's df.
type poolSpace struct {
	Total   int64  `json:"total"`
	Free    int64  `json:"free"`
	Largest int64  `json:"largest"`
	Device  string `json:"device"`
	Problem string `json:"problem"`
}

// watch keeps the pool installed where it should be, and its state current.
func (p *provisioner) watch(ctx context.Context) {
	var lastChoice choice
	var nextInstall time.Time
	for ctx.Err() == nil {
		was := p.now()
		// Even a sound driver is installed again now and then, which brings in a changed Secret.
		if c := p.choice(); p.installer != nil && (c != lastChoice || time.Now().After(nextInstall)) {
			executable, isChosen, err := p.installer.sync(ctx, c)
			p.update(func(s *state) { s.executable, s.chosen, s.installErr = executable, isChosen, err })
			// A pool that has been uninstalled may come back, as when the manifests are applied again.
			if lastChoice, nextInstall = c, time.Now().Add(housekeepingPeriod); err != nil || c == chosen && !isChosen {
				nextInstall = time.Now().Add(retryPeriod)
			}
		}
		space, err := p.measure(ctx)
		if ctx.Err() != nil {
			return
		}
		// With no labels yet to go by, a claim for this node must wait, rather than be handed back.
		isSettled := p.installer == nil || lastChoice != unknown
		p.update(func(s *state) { s.space, s.diskErr, s.checked = space, err, isSettled })
		p.announce(was, p.now())

		period := measurePeriod
		if p.now().problem() != nil {
			period = retryPeriod
		}
		sleep(ctx, settleTime, nil)
		sleep(ctx, period-settleTime, p.recheck)
	}
}

func (p *provisioner) choice() choice {
	switch node := p.node.Load(); {
	case len(p.nodes) == 0 || node != nil && p.nodes.Match(node.Labels):
		return chosen
	case node == nil:
		return unknown
	}
	return passedOver
}

func (p *provisioner) measure(ctx context.Context) (poolSpace, error) {
	if !p.isNodeLocal() || p.now().executable == "" {
		return poolSpace{}, nil
	}
	space, err := ask[poolSpace](ctx, p, "df", "-o=json")
	if err == nil && space.Problem != "" {
		err = errors.New(space.Problem)
	}
	space.Largest = max(space.Largest, space.Free) // an older driver does not say
	return space, err
}

// announce tells the cluster, and the pool's other loops, of a new state.
func (p *provisioner) announce(was, now state) {
	p.capacity.changed.send()
	if err := now.problem(); err != nil {
		p.warnNode("PoolUnavailable", p.advise(fmt.Sprintf("pool %q takes no new volumes on this node: %v", p.pool.Name, err)))
	} else if was.problem() != nil {
		p.tellNode("PoolAvailable", fmt.Sprintf("pool %q is available again", p.pool.Name))
	}
	if was.checked != now.checked || was.chosen != now.chosen || was.executable != now.executable || fmt.Sprint(was.problem()) != fmt.Sprint(now.problem()) {
		p.statusChanged.send()
		p.tidy.send()
		p.reregister.send()
		p.replay()
	}
}

// noteSpaceChanged has every pool measured again, since several may be on one filesystem.
func (a *agent) noteSpaceChanged() {
	for _, p := range a.pools {
		if p.isNodeLocal() {
			p.recheck.send()
		}
	}
}

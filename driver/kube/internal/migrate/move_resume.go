package migrate

import (
	"context"
	"slices"
	"sync"

	"stowage/driver/kube/internal/cluster"
)

// resumeEarlier finishes or rolls back the unfinished moves for which chosen is true. It returns a result for each,
// except for those that it rolled back.
func resumeEarlier(ctx context.Context, c *cluster.Cluster, o MoveOptions, chosen func(*moveRecord) bool) ([]*MovedClaim, error) {
	sources, err := listMoveSources(ctx, c)
	if err != nil {
		return nil, err
	}
	results := []*MovedClaim{}
	var settling sync.WaitGroup
	for i := range sources {
		// Skip an unreadable record. It is refused when its own claim is planned, and doctor reports it.
		if r, _ := recordOf(&sources[i]); r != nil && chosen(r) {
			m := &move{Cluster: c, moveRecord: *r, options: o, source: &sources[i], resumed: true}
			m.result = &MovedClaim{Namespace: r.Claim.Namespace, Claim: r.Claim.Name, From: r.From, To: r.To, Class: r.Class, Size: r.Size}
			results = append(results, m.result)
			settling.Go(func() { m.resume(ctx) })
		}
	}
	settling.Wait()
	return slices.DeleteFunc(results, func(m *MovedClaim) bool { return m.Outcome == "" }), nil
}

func (m *move) resume(ctx context.Context) {
	if m.options.DryRun {
		m.result.Outcome = MovePlanned
		m.result.note("that move has begun, with `%s`; a run would first finish it or roll it back", m.Command)
		return
	}
	if err := m.takeOver(ctx); err != nil {
		m.result.fail(err)
		return
	}
	defer m.keepRenewing(ctx, func(error) {})()
	switch switched, err := m.finishOrRollBack(ctx); {
	case err != nil:
		m.result.fail(err)
	case switched:
		m.result.Outcome = Moved
	default:
		for _, note := range append(m.result.Notes, "the earlier move had no copy that can be trusted, and was rolled back") {
			m.logf("%s", note)
		}
	}
}

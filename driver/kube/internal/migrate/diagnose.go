package migrate

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
)

// DiagnoseMoves reports each unfinished move. One that is keeping pods from starting is a fault, unless it may still be
// running.
func DiagnoseMoves(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	const longSilence = time.Minute // allows for clock skew
	sources, err := listMoveSources(ctx, c)
	for i := range sources {
		r, err := recordOf(&sources[i])
		if err != nil {
			d.Add("", "", backends.Fault, "moves", sources[i].Name, err.Error(), "finish the move with that version")
		}
		if r == nil || !c.IncludesNode(r.From.Node) && !c.IncludesNode(r.To.Node) || !c.IncludesPool(r.From.Pool) && !c.IncludesPool(r.To.Pool) {
			continue
		}
		severity, state := backends.Warning, "was left unfinished"
		isRecent := r.Run != "" && time.Since(r.Renewed) < longSilence
		if isRecent {
			state = "is under way, or has just been left unfinished"
		}
		if r.OldPolicy != "" && !r.Switched {
			if state += ", and its pods may be stopped or unable to start"; !isRecent {
				severity = backends.Fault
			}
		}
		d.Add("", "", severity, "moves", r.Claim.Namespace+"/"+r.Claim.Name, "its move to "+r.To.String()+" "+state, "run `"+r.Command+"` again")
	}
	return err
}

// DiagnoseConversions reports each unfinished conversion as a fault. A conversion takes only seconds, and keeps the
// claim's pods from starting until it ends.
func DiagnoseConversions(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	all, err := listConversions(ctx, c)
	named := map[string]bool{}
	for _, u := range all {
		claim := cluster.ClaimOf(u.volume)
		switch _, isLookedAt := c.PoolOf(u.volume); {
		case u.err != nil:
			d.Add("", "", backends.Fault, "conversions", claim, u.err.Error(), "finish the conversion with the version that began it")
		case isLookedAt && !named[claim] && u.volume.Spec.ClaimRef != nil:
			named[claim] = true
			d.Add("", "", backends.Fault, "conversions", claim, fmt.Sprintf("its conversion to %s is unfinished, and its pods may be unable to start", u.To),
				fmt.Sprintf("unless it is still running, run `kubectl stowage convert %s -n %s --to %s` again", u.volume.Spec.ClaimRef.Name, u.volume.Spec.ClaimRef.Namespace, u.To))
		}
	}
	return err
}

// CommittedSources returns the source PVs of the unfinished moves that have committed their copy.
func CommittedSources(ctx context.Context, c *cluster.Cluster) ([]corev1.PersistentVolume, error) {
	sources, err := listMoveSources(ctx, c)
	return slices.DeleteFunc(sources, func(pv corev1.PersistentVolume) bool {
		r, _ := recordOf(&pv) // DiagnoseMoves reports one that cannot be read
		return r == nil || r.Copy == nil
	}), err
}

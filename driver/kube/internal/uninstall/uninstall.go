package uninstall

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// driversRemoved is an annotation on the namespace. It tells a repeated run that the drivers are gone, so that it needs
// no agent.
const driversRemoved = pool.Vendor + "/drivers-removed"

// Removal is the report of uninstall.
type Removal struct {
	DryRun bool `json:"dryRun"`

	// Blockers are what the user must deal with first. If the initial check found them, nothing has been changed.
	Blockers []string `json:"blockers"`

	Removed []string `json:"removed"`
	Kept    []string `json:"kept"`
}

// uninstall is one run of the command.
type uninstall struct {
	*cluster.Cluster
	Removal
	force bool
}

// Run removes the whole installation, or the pool c.Pool, or only that pool's driver on c.Node. It never removes
// data. Every step is idempotent, so after a failure the same command resumes. With force, it skips nodes whose drivers
// it cannot remove.
func Run(ctx context.Context, c *cluster.Cluster, force, dryRun bool) (Removal, error) {
	if c.Node != "" && c.Pool == "" {
		return Removal{}, errors.New("with --node, name the pool to take off it with --pool")
	}
	u := &uninstall{Cluster: c, force: force, Removal: Removal{DryRun: dryRun, Blockers: []string{}, Removed: []string{}, Kept: []string{}}}
	reports, err := u.check(ctx)
	if err != nil || len(u.Blockers) > 0 {
		u.Kept = []string{}
		return u.Removal, err
	}
	if c.Node != "" {
		if err := u.removeDrivers(ctx, reports); err != nil || len(u.Blockers) > 0 {
			return u.Removal, err
		}
		// Restart the agent. Until then it would not reinstall the pool if the node regained the pool's labels.
		return u.Removal, c.Client.CoreV1().Pods(c.AgentNamespace).Delete(ctx, c.Agents[c.Node].Name, metav1.DeleteOptions{DryRun: u.dryRun()})
	}
	// The order matters. Before any driver is removed, stop new claims, and then make sure that no PV needs an agent.
	for _, step := range []func(context.Context) error{
		u.removeClasses, u.awaitDeletions, u.retainVolumes, u.removePoolFiles,
		func(ctx context.Context) error { return u.removeDrivers(ctx, reports) },
		u.retainVolumes, u.removeAgents, u.removePoolObjects, u.removeShared,
	} {
		if err := step(ctx); err != nil {
			u.Blockers = append(u.Blockers, err.Error()) // so that the report still shows what was done
		}
		if len(u.Blockers) > 0 {
			return u.Removal, nil
		}
	}
	if c.Pool != "" && len(u.Removed) == 0 {
		return u.Removal, c.CheckPoolExists(nil)
	}
	return u.Removal, nil
}

// awaitDeletions gives the agents a few seconds to delete the volumes of claims that were just deleted. retainVolumes
// keeps any that remain.
func (u *uninstall) awaitDeletions(ctx context.Context) error {
	const pause, timeout = 500 * time.Millisecond, 10 * time.Second
	if u.DryRun || u.DaemonSet == nil {
		return nil
	}
	err := wait.PollUntilContextTimeout(ctx, pause, timeout, false, func(context.Context) (bool, error) {
		volumes, err := u.ListPVs(ctx)
		return !slices.ContainsFunc(volumes, cluster.IsBeingDeleted), err
	})
	if wait.Interrupted(err) {
		return ctx.Err()
	}
	return err
}

// retainVolumes sets each PV to Retain and removes the agent's finalizer, so that the PV and its claim can be deleted
// without an agent.
func (u *uninstall) retainVolumes(ctx context.Context) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		volumes, err := u.ListPVs(ctx)
		for _, pv := range volumes {
			if pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete && !slices.Contains(pv.Finalizers, agent.Finalizer) {
				continue
			}
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
			pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == agent.Finalizer })
			if _, err := u.Client.CoreV1().PersistentVolumes().Update(ctx, &pv, metav1.UpdateOptions{DryRun: u.dryRun()}); swap.IgnoreNotFound(err) != nil {
				return err
			}
			if note := "PV " + pv.Name + ", whose policy is now Retain"; !slices.Contains(u.Kept, note) {
				u.Kept = append(u.Kept, note)
			}
		}
		return err
	})
}

// removeDrivers uninstalls the drivers on the nodes that answered during the initial check.
func (u *uninstall) removeDrivers(ctx context.Context, checked []cluster.NodeResult) (err error) {
	reports := checked
	if !u.DryRun {
		if reports, err = u.Responsive(checked).QueryNodes(ctx, report.Uninstall); err != nil {
			return err
		}
	}
	for _, a := range reports {
		if a.Err != nil && !u.DryRun {
			u.blockUnlessForced(cluster.Failure{Node: a.Name, Error: a.Err.Error()}.String(), "the drivers on node "+a.Name)
		}
		for _, p := range a.Pools {
			if driver := fmt.Sprintf("the driver of pool %s on node %s", p.Name, a.Name); p.Error != "" && !u.DryRun {
				u.blockUnlessForced(driver+" cannot be removed: "+p.Error, driver+": "+p.Error)
			} else if p.Installed {
				u.Removed = append(u.Removed, driver)
			}
		}
	}
	return nil
}

// Print writes one line for each thing that was removed, kept or in the way.
func (r Removal) Print(w io.Writer) {
	removed, kept := "removed", "kept"
	if r.DryRun {
		removed, kept = "would remove", "would keep"
	}
	for _, part := range []struct {
		verb  string
		lines []string
	}{{removed, r.Removed}, {kept, r.Kept}, {"in the way:", r.Blockers}} {
		for _, line := range part.lines {
			commandline.Printf(w, "%s %s\n", part.verb, commandline.OneLine(line))
		}
	}
}

// Err returns an error if there were blockers.
func (r Removal) Err() error {
	switch {
	case len(r.Blockers) == 0:
		return nil
	case len(r.Removed) == 0 || r.DryRun:
		return errors.New("something still depends on it, so nothing was changed")
	}
	return errors.New("it is removed only in part; deal with what is in the way, and run the same command again")
}

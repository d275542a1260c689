package cluster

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
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// driversRemoved is an annotation on the namespace, by which a repeat knows that it needs no agent.
const driversRemoved = pool.Vendor + "/drivers-removed"

// Removal is the report of uninstall.
type Removal struct {
	DryRun bool `json:"dryRun"`

	// Blockers are what must be dealt with first. If they were found beforehand, nothing has changed.
	Blockers []string `json:"blockers"`

	Removed []string `json:"removed"`
	Kept    []string `json:"kept"`
}

// uninstall is one run of the command.
type uninstall struct {
	*Cluster
	Removal
	force bool
}

// Uninstall removes the installation, or c.Pool, or only its driver on c.Node. It never
// removes data. Each step can be repeated, so after a failure the same command carries on.
// With force it passes over the nodes whose drivers it cannot remove.
func (c *Cluster) Uninstall(ctx context.Context, force, dryRun bool) (Removal, error) {
	if c.Node != "" && c.Pool == "" {
		return Removal{}, errors.New("with --node, name the pool to take off it with --pool")
	}
	u := &uninstall{Cluster: c, force: force, Removal: Removal{DryRun: dryRun, Blockers: []string{}, Removed: []string{}, Kept: []string{}}}
	answers, err := u.check(ctx)
	if err != nil || len(u.Blockers) > 0 {
		u.Kept = []string{}
		return u.Removal, err
	}
	if c.Node != "" {
		if err := u.removeDrivers(ctx, answers); err != nil || len(u.Blockers) > 0 {
			return u.Removal, err
		}
		// Until it restarts, the agent would not install the pool again if the node got the labels back.
		return u.Removal, c.Client.CoreV1().Pods(c.namespace).Delete(ctx, c.agents[c.Node].Name, metav1.DeleteOptions{DryRun: u.dryRun()})
	}
	// No new claim starts, and then no PV is left to wait for an agent, before any driver goes.
	for _, step := range []func(context.Context) error{
		u.removeClasses, u.awaitDeletions, u.retainVolumes, u.removePoolFiles,
		func(ctx context.Context) error { return u.removeDrivers(ctx, answers) },
		u.retainVolumes, u.removeAgents, u.removePoolObjects, u.removeShared,
	} {
		if err := step(ctx); err != nil {
			u.Blockers = append(u.Blockers, err.Error()) // so that the report still says what has been done
		}
		if len(u.Blockers) > 0 {
			return u.Removal, nil
		}
	}
	if c.Pool != "" && len(u.Removed) == 0 {
		return u.Removal, c.checkPoolExists(nil)
	}
	return u.Removal, nil
}

func isBeingDeleted(pv corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// awaitDeletions gives the agents a moment for the volumes whose claims have just been deleted. Any that remain are retained.
func (u *uninstall) awaitDeletions(ctx context.Context) error {
	const pause, patience = 500 * time.Millisecond, 10 * time.Second
	if u.DryRun || u.daemonSet == nil {
		return nil
	}
	err := wait.PollUntilContextTimeout(ctx, pause, patience, false, func(context.Context) (bool, error) {
		volumes, err := u.volumes(ctx)
		return !slices.ContainsFunc(volumes, isBeingDeleted), err
	})
	if wait.Interrupted(err) {
		return ctx.Err()
	}
	return err
}

// retainVolumes leaves each PV so that it, and its claim, can be deleted with no agent.
func (u *uninstall) retainVolumes(ctx context.Context) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		volumes, err := u.volumes(ctx)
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

// removeDrivers is given the nodes' answers from the check.
func (u *uninstall) removeDrivers(ctx context.Context, checked []answer) (err error) {
	answers := checked
	if !u.DryRun {
		if answers, err = u.answering(checked).askAll(ctx, report.Uninstall); err != nil {
			return err
		}
	}
	for _, a := range answers {
		if a.err != nil && !u.DryRun {
			u.blockUnlessForced(Failure{Node: a.name, Error: a.err.Error()}.String(), "the drivers on node "+a.name)
		}
		for _, p := range a.Pools {
			if driver := fmt.Sprintf("the driver of pool %s on node %s", p.Name, a.name); p.Error != "" && !u.DryRun {
				u.blockUnlessForced(driver+" cannot be removed: "+p.Error, driver+": "+p.Error)
			} else if p.Installed {
				u.Removed = append(u.Removed, driver)
			}
		}
	}
	return nil
}

// Print writes one line for each thing.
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

// Err is nil if nothing was in the way.
func (r Removal) Err() error {
	switch {
	case len(r.Blockers) == 0:
		return nil
	case len(r.Removed) == 0 || r.DryRun:
		return errors.New("something still depends on it, so nothing was changed")
	}
	return errors.New("it is removed only in part; deal with what is in the way, and run the same command again")
}

package migrate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
)

// MoveOptions are the options of move and evacuate.
type MoveOptions struct {
	// ToNode and ToClass give the destination. One that is empty stays as it is, if possible.
	ToNode, ToClass string

	// FromNode names the source's node, for a hostPath PV that does not.
	FromNode string

	// Size, unless zero, is the size of the new volume, and becomes the claim's request.
	Size int64

	Stop, Relay, DryRun bool

	// Command is the command line that resumes the move if it is killed. doctor shows it.
	Command string

	// Log receives messages about each step and wait. Progress is the terminal on which to draw progress, or nil.
	Log, Progress io.Writer

	// evacuating names the node that is being evacuated.
	evacuating string
}

// MoveOutcome says what a move did with one claim.
type MoveOutcome string

// The outcomes.
const (
	MovePlanned MoveOutcome = "planned"
	Moved       MoveOutcome = "moved"
	InPlace     MoveOutcome = "in place"
	MoveFailed  MoveOutcome = "failed"
)

// Location is where a claim's data is: a volume in a pool, or a directory. For a shared pool, Node is the node that
// reads or writes the data.
type Location struct {
	Node   string `json:"node,omitempty"`
	Pool   string `json:"pool,omitempty"`
	Volume string `json:"volume,omitempty"`
	Dir    string `json:"dir,omitempty"`
	Shared bool   `json:"shared,omitempty"`
}

func (l Location) String() string {
	switch {
	case l.Dir != "":
		return l.Dir + " on " + l.Node
	case l.Shared:
		return "pool " + l.Pool
	}
	return "pool " + l.Pool + " on " + l.Node
}

// MovedClaim is one claim's part of a report.
type MovedClaim struct {
	Namespace string      `json:"namespace"`
	Claim     string      `json:"claim"`
	Outcome   MoveOutcome `json:"outcome"`
	From      Location    `json:"from,omitzero"`
	To        Location    `json:"to,omitzero"`
	Class     string      `json:"class,omitempty"`
	Size      int64       `json:"size,omitempty"`

	// Bytes were copied while the source was in use, and ChangedBytes after it had stopped.
	Bytes        int64 `json:"bytes"`
	ChangedBytes int64 `json:"changedBytes"`

	Notes []string `json:"notes,omitempty"`
	Error string   `json:"error,omitempty"`
}

func (m *MovedClaim) note(format string, args ...any) {
	m.Notes = append(m.Notes, fmt.Sprintf(format, args...))
}

func (m *MovedClaim) fail(err error) { m.Outcome, m.Error = MoveFailed, err.Error() }

// Moves is the report of move and evacuate.
type Moves struct {
	Claims []*MovedClaim `json:"claims"`

	// Stays describes what evacuate found on the node and could not move, because it has no claim.
	Stays []string `json:"stays,omitempty"`

	dryRun bool
}

// Print writes a line for each claim, and its notes.
func (r Moves) Print(w io.Writer) {
	for _, m := range r.Claims {
		switch name := m.Namespace + "/" + m.Claim; m.Outcome {
		case MoveFailed:
			commandline.Printf(w, "claim %s: %s\n", name, commandline.OneLine(m.Error))
		case InPlace:
			commandline.Printf(w, "claim %s is in %s already\n", name, m.From.String())
		default:
			verb := map[MoveOutcome]string{Moved: "moved", MovePlanned: "would move"}[m.Outcome]
			commandline.Printf(w, "%s claim %s (%s) from %s to %s, with class %s\n", verb, name, backends.FormatSize(m.Size), m.From.String(), m.To.String(), m.Class)
		}
		for _, note := range m.Notes {
			commandline.Printf(w, "  %s\n", note)
		}
	}
	if len(r.Claims) == 0 {
		fmt.Fprintln(w, "There is no claim to move.")
	}
	for _, what := range r.Stays {
		commandline.Printf(w, "left on the node: %s\n", what)
	}
	if r.dryRun {
		fmt.Fprintln(w, "Nothing has been changed.")
	}
}

// Err returns an error that counts the failures and quotes the first, or nil if there were none.
func (r Moves) Err() error {
	failed := slices.DeleteFunc(slices.Clone(r.Claims), func(m *MovedClaim) bool { return m.Outcome != MoveFailed })
	if len(failed) == 0 {
		return nil
	}
	return fmt.Errorf("%d of %d claims failed; %s/%s: %s", len(failed), len(r.Claims), failed[0].Namespace, failed[0].Claim, failed[0].Error)
}

// Move moves claims of one namespace to one destination, and stops their pods once for all of them. It first finishes
// or rolls back any of their moves that an earlier run left unfinished.
func Move(ctx context.Context, c *cluster.Cluster, namespace string, names []string, o MoveOptions) (Moves, error) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	r := Moves{dryRun: o.DryRun}
	earlier, err := resumeEarlier(ctx, c, o, func(record *moveRecord) bool {
		return record.Claim.Namespace == namespace && slices.Contains(names, record.Claim.Name)
	})
	if r.Claims = earlier; err != nil || !allMoved(earlier) {
		return r, err
	}
	s, err := inventoryNodes(ctx, c)
	if err != nil {
		return r, err
	}
	for _, m := range moveTogether(ctx, c, s, namespace, names, o) {
		if m.Outcome != InPlace || !slices.ContainsFunc(earlier, func(e *MovedClaim) bool { return e.Claim == m.Claim }) {
			r.Claims = append(r.Claims, m)
		}
	}
	return r, nil
}

func allMoved(claims []*MovedClaim) bool {
	return !slices.ContainsFunc(claims, func(m *MovedClaim) bool { return m.Outcome != Moved })
}

// moveTogether plans and checks the moves of several claims, and starts them only if all pass.
func moveTogether(ctx context.Context, c *cluster.Cluster, s *nodeInventory, namespace string, names []string, o MoveOptions) (results []*MovedClaim) {
	moves, err := planMoves(ctx, c, s, namespace, names, o)
	for _, m := range moves {
		results = append(results, m.result)
	}
	moves = slices.DeleteFunc(moves, func(m *move) bool { return m.result.Outcome == InPlace })
	for _, m := range moves {
		if err == nil {
			err = m.check(ctx)
		}
	}
	if ctx.Err() != nil {
		err = errInterrupted
	}
	for _, m := range moves {
		if err != nil {
			m.result.Notes = nil
			m.result.fail(err)
		} else if s.reserve(m.To, m.Size); o.DryRun {
			m.result.Notes = append(m.steps, m.result.Notes...)
		}
	}
	if err == nil && !o.DryRun {
		runTogether(ctx, moves)
	}
	return results
}

// runTogether runs moves concurrently. None stops the workload until all have finished their first pass.
func runTogether(ctx context.Context, moves []*move) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var copying, running sync.WaitGroup
	copying.Add(len(moves))
	for i, m := range moves {
		if i > 0 {
			m.options.Progress = nil // the terminal has only one progress line
		}
		arrive := sync.OnceFunc(copying.Done)
		running.Go(func() {
			m.run(ctx, func() { arrive(); copying.Wait() }, func() {
				cancel(errors.New("claim " + m.Claim.Name + ", which moves with it, has failed"))
				arrive()
			})
		})
	}
	running.Wait()
}

func podNames(names []string) string {
	if len(names) == 1 {
		return "pod " + names[0]
	}
	return "pods " + strings.Join(names, ", ")
}

package cluster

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
)

// MoveOptions are those of move and evacuate.
type MoveOptions struct {
	// ToNode and ToClass say where to. What is left out stays as it is, if it can.
	ToNode, ToClass string

	// FromNode has the data of a PV that does not say where that is.
	FromNode string

	// Size, if it is not zero, is the new volume's, and becomes the claim's request.
	Size int64

	Stop, Relay, DryRun bool

	// Command is the one that carries on after a kill, for doctor to show.
	Command string

	// Log is told what is being done or waited for. Progress is nil unless there is a terminal.
	Log, Progress io.Writer

	// leaving is the node that is being evacuated.
	leaving string
}

// MoveOutcome is what became of one claim.
type MoveOutcome string

// The outcomes.
const (
	MovePlanned MoveOutcome = "planned"
	Moved       MoveOutcome = "moved"
	InPlace     MoveOutcome = "in place"
	MoveFailed  MoveOutcome = "failed"
)

// Location is where a claim's data is: a volume of a pool, or a directory. A shared pool's has the node that reads or writes it.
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

	// Bytes were copied while the source was in use, and ChangedBytes once it was not.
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

	// Stays is what evacuate has found on the node, other than claims.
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

// Err counts the failures, and gives the first.
func (r Moves) Err() error {
	failed := slices.DeleteFunc(slices.Clone(r.Claims), func(m *MovedClaim) bool { return m.Outcome != MoveFailed })
	if len(failed) == 0 {
		return nil
	}
	return fmt.Errorf("%d of %d claims failed; %s/%s: %s", len(failed), len(r.Claims), failed[0].Namespace, failed[0].Claim, failed[0].Error)
}

// Move moves claims of one namespace to one place, and stops their pods once for all of them.
// It first finishes, or puts back, what an earlier run has left of them.
func (c *Cluster) Move(ctx context.Context, namespace string, names []string, o MoveOptions) (Moves, error) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	r := Moves{dryRun: o.DryRun}
	earlier, err := c.settleEarlier(ctx, o, func(record *moveRecord) bool {
		return record.Claim.Namespace == namespace && slices.Contains(names, record.Claim.Name)
	})
	if r.Claims = earlier; err != nil || !allMoved(earlier) {
		return r, err
	}
	s, err := c.surveyForMoves(ctx)
	if err != nil {
		return r, err
	}
	for _, m := range c.moveTogether(ctx, s, namespace, names, o) {
		if m.Outcome != InPlace || !slices.ContainsFunc(earlier, func(e *MovedClaim) bool { return e.Claim == m.Claim }) {
			r.Claims = append(r.Claims, m)
		}
	}
	return r, nil
}

func allMoved(claims []*MovedClaim) bool {
	return !slices.ContainsFunc(claims, func(m *MovedClaim) bool { return m.Outcome != Moved })
}

// moveTogether starts none of the moves unless it finds nothing against any.
func (c *Cluster) moveTogether(ctx context.Context, s *moveSurvey, namespace string, names []string, o MoveOptions) (results []*MovedClaim) {
	moves, err := c.planMoves(ctx, s, namespace, names, o)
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
		err = errMoveInterrupted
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

// runTogether lets no move stop the workload until each has made its first copy.
func runTogether(ctx context.Context, moves []*move) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var copying, running sync.WaitGroup
	copying.Add(len(moves))
	for i, m := range moves {
		if i > 0 {
			m.options.Progress = nil // there is one line for it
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

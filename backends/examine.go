package backends

import "context"

// NodeChecker is storage that needs something of the node, which `stowage doctor` checks.
type NodeChecker interface {
	// ExamineNode asks no server.
	ExamineNode(ctx context.Context) []Finding
}

// VolumeChecker is storage whose volumes can go wrong in ways of their own.
type VolumeChecker interface {
	// ExamineVolume is called under the volume's lock, as are its findings' Fix.
	ExamineVolume(ctx context.Context, v Volume) []Finding
}

// Finding is something that needs an operator.
type Finding struct {
	// Check and Subject tell it from other findings: its kind, and what it is about.
	Check   string `json:"check"`
	Subject string `json:"subject"`

	Severity Severity `json:"severity"`
	Problem  string   `json:"problem"`
	Remedy   string   `json:"remedy"`

	// Fix, if set, is a repair that is always safe, and removes no data.
	Fix func(context.Context) error `json:"-"`
}

// Severity is how much a finding matters.
type Severity string

// The severities.
const (
	Fault   Severity = "fault"   // something does not work, or is not as promised
	Warning Severity = "warning" // it may come to that
	Fixed   Severity = "fixed"   // a repair has just cleared it
)

// Trouble returns err as a fault, or nothing if it is nil.
func Trouble(check, subject string, err error, remedy string) []Finding {
	if err == nil {
		return nil
	}
	return []Finding{{Check: check, Subject: subject, Severity: Fault, Problem: err.Error(), Remedy: remedy}}
}

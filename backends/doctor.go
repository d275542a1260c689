package backends

import "context"

// NodeChecker is a backend that needs something on the node, such as a tool or a kernel module, for `stowage doctor` to
// check.
type NodeChecker interface {
	// ExamineNode checks the node. It must not contact any server.
	ExamineNode(ctx context.Context) []Finding
}

// VolumeChecker is a backend that has its own checks of each volume, for `stowage doctor`.
type VolumeChecker interface {
	// ExamineVolume checks one volume. The engine holds the volume's lock around it, and around the Fix of any finding.
	ExamineVolume(ctx context.Context, v Volume) []Finding
}

// Finding is a problem that `stowage doctor` reports to the operator.
type Finding struct {
	// Check is the name of the check, and Subject is what it was run on. Together they identify the finding.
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
	Warning Severity = "warning" // something may soon stop working
	Fixed   Severity = "fixed"   // a repair has just cleared it
)

// Trouble returns err as a single finding of severity Fault, or nil if err is nil.
func Trouble(check, subject string, err error, remedy string) []Finding {
	if err == nil {
		return nil
	}
	return []Finding{{Check: check, Subject: subject, Severity: Fault, Problem: err.Error(), Remedy: remedy}}
}

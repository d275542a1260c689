package flex

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// Reply is the one JSON object that a call prints.
type Reply struct {
	Status  Status `json:"status"`
	Code    Code   `json:"code,omitempty"`
	Message string `json:"message,omitempty"`

	// Capabilities must be omitted rather than null, because null makes the kubelet panic.
	Capabilities *Capabilities `json:"capabilities,omitempty"`

	// Pool describes the pool to a provisioner, in the reply to init.
	Pool *Pool `json:"pool,omitempty"`

	Device     string  `json:"device,omitempty"`
	Attached   *bool   `json:"attached,omitempty"`
	VolumeName string  `json:"volumeName,omitempty"`
	Volume     *Volume `json:"volume,omitempty"`
}

// Capabilities is what init tells the kubelet. Every field is always written, because most of Kubernetes' defaults are
// true.
type Capabilities struct {
	Attach           bool `json:"attach"`
	FSGroup          bool `json:"fsGroup"`
	RequiresFSResize bool `json:"requiresFSResize"`
	SupportsMetrics  bool `json:"supportsMetrics"`
	SELinuxRelabel   bool `json:"selinuxRelabel"`
}

// Pool describes the pool that the driver serves.
type Pool struct {
	Name  string               `json:"name"`
	Reach backends.AccessScope `json:"reach"`

	// These say whether the pool's volumes are devices, can be copied and can grow, and whether df can measure the
	// pool.
	Block     bool `json:"block,omitempty"`
	Snapshots bool `json:"snapshots,omitempty"`
	Grows     bool `json:"grows,omitempty"`
	Measures  bool `json:"measures,omitempty"`
}

// Volume describes what provision created, so that the caller can write a PersistentVolume for it.
type Volume struct {
	Size        int64                `json:"size"`
	FSType      string               `json:"fsType,omitempty"`
	Reach       backends.AccessScope `json:"reach"`
	Labels      map[string]string    `json:"labels,omitempty"`
	Annotations map[string]string    `json:"annotations,omitempty"`

	// VolumeMode is BlockMode, or empty for a filesystem.
	VolumeMode string `json:"volumeMode,omitempty"`

	// Topology holds the labels that a node needs to reach the volume, such as its zone.
	Topology map[string]string `json:"topology,omitempty"`
}

// Status is the outcome, as Kubernetes spells it.
type Status string

// The statuses. The kubelet remembers NotSupported for a verb, and never calls that verb again for any volume. So it
// must never be the answer to a problem with one volume.
const (
	Success      Status = "Success"
	Failure      Status = "Failure"
	NotSupported Status = "Not supported"
)

// Code is the stable name of a kind of Failure.
type Code string

// The codes.
const (
	Invalid     Code = "Invalid"
	Denied      Code = "Denied"
	NotFound    Code = "NotFound"
	Conflict    Code = "Conflict"
	InUse       Code = "InUse"
	NoSpace     Code = "NoSpace"
	Unavailable Code = "Unavailable"
	Internal    Code = "Internal"
)

var codes = map[backends.Failure]Code{
	backends.ErrInvalid:     Invalid,
	backends.ErrDenied:      Denied,
	backends.ErrNotFound:    NotFound,
	backends.ErrConflict:    Conflict,
	backends.ErrInUse:       InUse,
	backends.ErrNoSpace:     NoSpace,
	backends.ErrUnavailable: Unavailable,
}

// systemErrors gives a code and a remedy to errors from the system, which have neither.
var systemErrors = []struct {
	err    error
	code   Code
	remedy string
}{
	{context.DeadlineExceeded, Unavailable, "try again, or raise timeout in pool.yaml"},
	{context.Canceled, Unavailable, "the call was interrupted, and can be repeated"},
	{unix.ENOTCONN, Unavailable, "the storage's servers cannot be reached, or its client on this node has died; try again"},
	{unix.EIO, Internal, "a disk or a server has failed; see dmesg"},
	{unix.ENOSPC, NoSpace, "free some space on that filesystem"},
	{unix.EDQUOT, NoSpace, "raise the quota on that filesystem"},
	{unix.EROFS, Unavailable, "make that filesystem writable, or move the pool's root"},
	{unix.EACCES, Denied, "run it as root"},
	{unix.EPERM, Denied, "run it as root on the node, or in a privileged container"},
	{unix.EBUSY, InUse, "try again once it is free"},
	{unix.ENOTDIR, Invalid, "a file is in the way of that path"},
	{unix.ENAMETOOLONG, Invalid, "use a shorter path"},
}

// FailureOf turns an error into a reply.
func FailureOf(err error) Reply {
	if kind, ok := errors.AsType[backends.Failure](err); ok {
		return Reply{Status: Failure, Code: codes[kind], Message: err.Error()}
	}
	for _, known := range systemErrors {
		if errors.Is(err, known.err) {
			return Reply{Status: Failure, Code: known.code, Message: err.Error() + "; " + known.remedy}
		}
	}
	return Reply{Status: Failure, Code: Internal, Message: err.Error()}
}

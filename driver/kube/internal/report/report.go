// Package report is what one node tells `kubectl stowage`. It is gathered in the agent's container, by running each
// pool's installed driver on the node.
package report

import (
	"time"

	"stowage/backends"
)

// Topic is what a node is asked about.
type Topic string

// The topics.
const (
	Space     Topic = "df"
	Volumes   Topic = "ls"
	Mounts    Topic = "mounts" // like Volumes, but does not measure their usage
	Doctor    Topic = "doctor"
	Fix       Topic = "fix" // like Doctor, but first makes its safe repairs
	Uninstall Topic = "uninstall"
)

// Node is one node's report.
type Node struct {
	Version string `json:"version"`

	// Findings are the agent's own, and are not about any one pool.
	Findings []Finding `json:"findings,omitempty"`

	// Pools are those that are installed on the node, or should be.
	Pools []Pool `json:"pools"`
}

// Pool is one pool on the node. The topic decides which of its fields are set.
type Pool struct {
	Name      string `json:"name"`
	Installed bool   `json:"installed"`

	// CSIOnly is set if the node has no plugin directory, so that its kubelet cannot mount the pool's FlexVolumes.
	CSIOnly bool `json:"csiOnly,omitempty"`

	// Served is false for a driver that is installed on the node, but is not one of the agent's pools.
	Served bool `json:"served"`

	// Chosen is set if the node matches the pool's `nodes` labels.
	Chosen bool `json:"chosen"`

	// InstallError is why the agent could not install the pool. Error is why the driver did not answer in full.
	InstallError string `json:"installError,omitempty"`
	Error        string `json:"error,omitempty"`

	Reach     backends.AccessScope `json:"reach,omitempty"`
	Disk      Disk                 `json:"disk"`
	Volumes   []Volume             `json:"volumes,omitempty"`
	Snapshots []Snapshot           `json:"snapshots,omitempty"`
	Findings  []Finding            `json:"findings,omitempty"`
}

// Disk is the output of the driver's df.
type Disk struct {
	Backend string `json:"backend,omitempty"`
	Total   *int64 `json:"total,omitempty"`
	Free    *int64 `json:"free,omitempty"`
	Largest *int64 `json:"largest,omitempty"`
	Device  string `json:"device,omitempty"`
	Problem string `json:"problem,omitempty"`
}

// Volume is one entry of the driver's ls.
type Volume struct {
	Name   string           `json:"name"`
	Size   int64            `json:"size"`
	Used   *int64           `json:"used,omitempty"`
	Inodes *backends.Inodes `json:"inodes,omitempty"`
	Owner  string           `json:"owner,omitempty"`
	Claim  string           `json:"claim,omitempty"`
	Mounts []Mount          `json:"mounts,omitempty"`
}

// Mount is one place where a volume is mounted.
type Mount struct {
	Dir string `json:"dir"`
}

// Snapshot is one entry of the driver's snapshot ls.
type Snapshot struct {
	Name   string    `json:"name"`
	Volume string    `json:"volume"`
	Size   int64     `json:"size"`
	Taken  time.Time `json:"taken"`
	Claim  string    `json:"claim,omitempty"`

	// VolumeMode is Block, or empty for a filesystem.
	VolumeMode string `json:"volumeMode,omitempty"`
}

// Finding is one finding of the driver's doctor.
type Finding struct {
	backends.Finding
	Fixable bool `json:"fixable"`
}

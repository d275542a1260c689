// Package managed is what the driver knows of the agent that installed it: the
// node's name in the cluster, and whether the node is to take new volumes.
package managed

import (
	"path/filepath"
	"regexp"

	"stowage/driver/host"
	"stowage/driver/pool"
)

// The agent's container has the node's root at the path in RootVariable, and the pools' files in PoolDir.
const (
	RootVariable = "STOWAGE_HOST_ROOT"
	PoolDir      = "/etc/stowage/pools"
)

// Settings are kept beside the installed driver. A driver that no agent has installed has none.
type Settings struct {
	host.Versioned
	Node string `json:"node"`

	// NoNewVolumes is set on a node that has lost the pool's labels.
	NoNewVolumes bool `json:"noNewVolumes,omitempty"`
}

// Of returns the settings of an installed pool.
func Of(p pool.Pool) (Settings, error) {
	if p.File == "" {
		return Settings{}, nil
	}
	return Read(filepath.Dir(p.File))
}

// Read returns the settings in a driver's directory.
func Read(driverDir string) (s Settings, err error) {
	err = host.ReadDocument(filepath.Join(driverDir, pool.AgentFile), &s)
	return s, host.IgnoreMissing(err)
}

// Write stores the settings in a driver's directory.
func (s Settings) Write(driverDir string) error {
	return host.WriteDocument(filepath.Join(driverDir, pool.AgentFile), &s)
}

// ForKubectl rewrites the commands in a message so that they work from kubectl,
// since the agent puts no stowage on the node's PATH.
func ForKubectl(message, node, poolName string) string {
	if node == "" {
		return message
	}
	command := regexp.MustCompile("`stowage (--pool \\S+ )?")
	return command.ReplaceAllLiteralString(message, "`kubectl stowage exec --node "+node+" --pool "+poolName+" -- ")
}

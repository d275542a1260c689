// Package managed holds what the driver knows about the agent that installed it: the node's name in the cluster, and
// whether the node accepts new volumes.
package managed

import (
	"path/filepath"
	"regexp"

	"stowage/driver/host"
	"stowage/driver/pool"
)

// In the agent's container, the environment variable RootVariable says where the node's root is mounted, and PoolDir
// holds the pools' files.
const (
	RootVariable = "STOWAGE_HOST_ROOT"
	PoolDir      = "/etc/stowage/pools"
)

// Settings are stored beside the installed driver. They are empty for a driver that no agent installed.
type Settings struct {
	host.Versioned
	Node string `json:"node"`

	// NoNewVolumes is set on a node that no longer has the pool's labels.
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

// ForKubectl rewrites the stowage commands that a message suggests as `kubectl stowage exec` commands, because the
// agent does not put stowage on the node's PATH.
func ForKubectl(message, node, poolName string) string {
	if node == "" {
		return message
	}
	command := regexp.MustCompile("`stowage (--pool \\S+ )?")
	return command.ReplaceAllLiteralString(message, "`kubectl stowage exec --node "+node+" --pool "+poolName+" -- ")
}

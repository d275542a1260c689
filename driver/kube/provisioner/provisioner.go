// Package provisioner makes and removes PersistentVolumes for FlexVolume
// drivers. It reaches storage only by executing them.
package provisioner

import (
	"context"
	"os/exec"

	"k8s.io/client-go/kubernetes"

	"stowage/driver/kube/internal/agent"
)

// Annotations on volumes.
const (
	// ProvisionedByAnnotation names the provisioner that will delete a PV.
	ProvisionedByAnnotation = agent.ProvisionedByAnnotation

	// CreatedByAnnotation has the value CreatedBy on every PV of a flex provisioner.
	CreatedByAnnotation = agent.CreatedByAnnotation
	CreatedBy           = agent.CreatedBy

	// NodeAnnotation names the node that holds a node-local volume.
	NodeAnnotation = agent.NodeAnnotation
)

// Config is what a provisioner serves.
type Config struct {
	Client  kubernetes.Interface
	Drivers []*Driver

	// Node is the one that this process runs on. Only node-local pools need it.
	Node string

	// Namespace holds the lease and the published free space.
	Namespace string

	// Lease names the election for drivers that are not node-local. If it is
	// empty, this process must be their only provisioner.
	Lease string

	// Listen, if set, is the address for health checks and metrics.
	Listen string
}

// Driver is a FlexVolume driver that can provision.
type Driver struct {
	// Provisioner is its name in a StorageClass, and FlexName in a PV.
	Provisioner string
	FlexName    string

	Executable string

	// Root, if set, is the node's root directory, in which the driver runs.
	Root string

	// Upkeep, if set, runs with each round of housekeeping.
	Upkeep func(context.Context) error
}

// Run serves until ctx ends.
func Run(ctx context.Context, c Config) error {
	config := agent.Config{Client: c.Client, Node: c.Node, Namespace: c.Namespace, Lease: c.Lease, Listen: c.Listen}
	for _, d := range c.Drivers {
		config.Drivers = append(config.Drivers, agent.Driver(*d))
	}
	return agent.Run(ctx, config)
}

// Command prepares a run of a program, inside root if that is set.
func Command(ctx context.Context, root, program string, args ...string) *exec.Cmd {
	return agent.Command(ctx, root, program, args...)
}

// Ask runs a command that prints JSON, and decodes that, even if it fails.
func Ask[Answer any](cmd *exec.Cmd) (Answer, error) { return agent.RunJSON[Answer](cmd) }

// CheckParameter refuses, in a StorageClass for Stowage, a key that is the
// claim's or the pod's to set. The driver checks the others.
func CheckParameter(key string) error {
	_, err := agent.ParameterName(key)
	return err
}

// Package provisioner creates and deletes PersistentVolumes for FlexVolume drivers. It reaches storage only by
// executing them. It is the exported interface of the internal package agent.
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

// Config says what a provisioner serves.
type Config struct {
	Client  kubernetes.Interface
	Drivers []*Driver

	// Node is the name of the node that this process runs on. Only node-local pools need it.
	Node string

	// Namespace holds the Lease and the CSIStorageCapacity objects.
	Namespace string

	// Lease names the Lease that elects a provisioner for the drivers that are not node-local. If it is empty there is
	// no election, and this process must be their only provisioner.
	Lease string

	// Listen, if set, is the address for health checks and metrics.
	Listen string
}

// Driver is a FlexVolume driver that can provision.
type Driver struct {
	// Provisioner is the driver's name in a StorageClass, and FlexName its name in a PV.
	Provisioner string
	FlexName    string

	Executable string

	// Root, if set, is where the node's root filesystem is mounted. The driver runs chrooted there.
	Root string

	// Upkeep, if set, runs with each round of housekeeping.
	Upkeep func(context.Context) error
}

// Run serves the drivers until ctx ends.
func Run(ctx context.Context, c Config) error {
	config := agent.Config{Client: c.Client, Node: c.Node, Namespace: c.Namespace, Lease: c.Lease, Listen: c.Listen}
	for _, d := range c.Drivers {
		config.Drivers = append(config.Drivers, agent.Driver(*d))
	}
	return agent.Run(ctx, config)
}

// Command returns the command to run a program, chrooted into root if that is not empty.
func Command(ctx context.Context, root, program string, args ...string) *exec.Cmd {
	return agent.Command(ctx, root, program, args...)
}

// Ask runs a command and decodes the JSON that it prints. If the command fails, the result still holds whatever could
// be decoded.
func Ask[Answer any](cmd *exec.Cmd) (Answer, error) { return agent.RunJSON[Answer](cmd) }

// CheckParameter refuses a parameter of a Stowage StorageClass that comes from the claim or the pod. The driver
// validates all others.
func CheckParameter(key string) error {
	_, err := agent.ParameterName(key)
	return err
}

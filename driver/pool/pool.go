// Package pool reads pool.yaml: a backend, its settings, and what pods may ask of it.
package pool

import (
	"bytes"
	"path/filepath"
	"slices"
	"time"

	"go.yaml.in/yaml/v3"

	"stowage/backends"
)

const (
	// FileName is the pool's file in a plugin directory.
	FileName = "pool.yaml"

	// IdentityFile is beside it, and says which disk and storage the pool was installed with.
	IdentityFile = ".identity.json"

	// AgentFile is there too, with the settings of the agent that installed the pool.
	AgentFile = ".agent.json"

	// ResticFile is there too, if the agent has brought restic in its image.
	ResticFile = ".restic"

	// Vendor starts the name of every pool's driver.
	Vendor = "stowage"

	// Label names the pool on Kubernetes' objects.
	Label = Vendor + "/pool"

	// CSIOnlyDir takes the place of the plugin directory, for a pool with CSI, on a node that can have none.
	CSIOnlyDir = "/var/lib/" + Vendor + "-drivers"

	// DefaultTimeout is the deadline of a call, unless the pool sets another.
	DefaultTimeout = 2 * time.Minute

	defaultRoot = "/var/lib/stowage"
	builtInName = "local"
	builtInFile = "name: " + builtInName + "\nbackend: image\n"
)

// Pool is a valid pool.yaml, with its defaults filled in.
type Pool struct {
	Name     string
	Kind     backends.Kind
	Root     string
	Settings backends.Values
	Inline   Inline
	Timeout  time.Duration

	// Nodes chooses the nodes of a cluster that get the pool. If it is empty, all do.
	Nodes Labels

	// Backup is nil for a pool that has no repository.
	Backup *Backup

	// ControllerAttaches is true for `attach: controller`.
	ControllerAttaches bool

	// CSI is true if the agent also serves the pool through CSI.
	CSI bool

	// File is where the pool was read. It is empty for the built-in pool.
	File string

	// PluginDir, if set, finds the directory in which the pool may be installed.
	PluginDir func() (string, error)

	document *yaml.Node
}

// Inline bounds the volumes that pods create by mounting them.
type Inline struct {
	// Namespaces may hold "*". Without any, inline volumes are off.
	Namespaces []string

	// MaxSize and MaxTotal are zero where the pool does not set them.
	MaxSize  int64
	MaxTotal int64
}

// Admits reports whether pods of the namespace may have inline volumes.
func (i Inline) Admits(namespace string) bool {
	return slices.Contains(i.Namespaces, "*") || slices.Contains(i.Namespaces, namespace)
}

// EnforcesSize reports whether writes stop at the size of the volume with this
// key or, given none, at that of a new volume.
func (p Pool) EnforcesSize(key string) bool {
	backend, _ := p.Backend(nil)
	if rationer, ok := backend.(backends.QuotaEnforcer); ok {
		return rationer.EnforcesSize(key)
	}
	return p.Kind.EnforcesSize
}

// Dir holds the pool's records, log and node-local data.
func (p Pool) Dir() string { return filepath.Join(p.Root, p.Name) }

// Driver is the name by which Kubernetes knows the pool.
func (p Pool) Driver() string { return Vendor + "/" + p.Name }

// Provisioner returns the name of a pool's provisioner, and of its StorageClass.
// It has no slash, or the scheduler would not heed the pool's free space.
func Provisioner(name string) string { return Vendor + "-" + name }

// CSIDriver returns the name of a pool's CSI driver. That of the longest pool just fits CSI's 63 characters.
func CSIDriver(name string) string { return name + "." + Vendor }

// CSIClass returns the name of the StorageClass of a pool's CSI driver.
func CSIClass(name string) string { return Provisioner(name) + "-csi" }

// DriverDir is where the named pool is installed in a kubelet's plugin directory.
func DriverDir(pluginDir, name string) string { return filepath.Join(pluginDir, Vendor+"~"+name) }

// Backend makes the pool's backend, with the secrets of this call.
func (p Pool) Backend(secrets backends.Secrets) (backends.Backend, error) {
	if p.Kind.New == nil {
		return nil, backends.ErrInvalid.Errorf("the lite build leaves out the backend %s; use the full one", p.Kind.Name)
	}
	return p.Kind.New(backends.Config{Pool: p.Name, Dir: p.Dir(), Settings: p.Settings, ControllerAttaches: p.ControllerAttaches, Secrets: secrets})
}

// Text is the pool's file, comments included, with the root that is in force.
// The kubelet will not have the STOWAGE_ROOT of whoever installed it.
func (p Pool) Text() ([]byte, error) {
	var root yaml.Node
	root.SetString(p.Root)
	top := *p.document.Content[0]
	top.Content = slices.Clone(top.Content)
	if i := indexOfKey(&top, "root"); i >= 0 {
		root.LineComment = top.Content[i+1].LineComment
		top.Content[i+1] = &root
	} else {
		top.Content = append(top.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: "root"}, &root)
	}
	document := *p.document
	document.Content = []*yaml.Node{&top}

	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	err := encoder.Encode(&document)
	return text.Bytes(), err
}

func indexOfKey(mapping *yaml.Node, name string) int {
	for i := 0; i < len(mapping.Content); i += 2 {
		if _, err := keys(name).Find(mapping.Content[i].Value); err == nil {
			return i
		}
	}
	return -1
}

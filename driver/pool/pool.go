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

	// IdentityFile is beside FileName, and records which disk and storage the pool was installed with.
	IdentityFile = ".identity.json"

	// AgentFile is beside FileName, and holds the settings of the agent that installed the pool.
	AgentFile = ".agent.json"

	// ResticFile is beside FileName, and is the copy of restic from the agent's image, if that has one.
	ResticFile = ".restic"

	// Vendor starts the name of every pool's driver.
	Vendor = "stowage"

	// Label names the pool on Kubernetes' objects.
	Label = Vendor + "/pool"

	// CSIOnlyDir is where a pool with CSI is installed on a node that cannot have a FlexVolume plugin directory.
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

// Inline holds the limits on inline volumes, which pods create by mounting them.
type Inline struct {
	// Namespaces are those whose pods may have inline volumes, or "*" for all. If it is empty, none may.
	Namespaces []string

	// MaxSize and MaxTotal are zero where the pool does not set them.
	MaxSize  int64
	MaxTotal int64
}

// Admits reports whether pods of the namespace may have inline volumes.
func (i Inline) Admits(namespace string) bool {
	return slices.Contains(i.Namespaces, "*") || slices.Contains(i.Namespaces, namespace)
}

// EnforcesSize reports whether the size of the volume with this key is enforced or, if key is empty, whether that of a
// new volume would be.
func (p Pool) EnforcesSize(key string) bool {
	backend, _ := p.Backend(nil)
	if enforcer, ok := backend.(backends.QuotaEnforcer); ok {
		return enforcer.EnforcesSize(key)
	}
	return p.Kind.EnforcesSize
}

// Dir holds the pool's records, log and node-local data.
func (p Pool) Dir() string { return filepath.Join(p.Root, p.Name) }

// Driver is the name by which Kubernetes knows the pool.
func (p Pool) Driver() string { return Vendor + "/" + p.Name }

// Provisioner returns the name of a pool's provisioner, which is also that of its StorageClass. It has no slash,
// because the scheduler would then ignore the pool's free space.
func Provisioner(name string) string { return Vendor + "-" + name }

// CSIDriver returns the name of a pool's CSI driver. With the longest pool name, it just fits CSI's limit of 63
// characters.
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

// Text returns the pool's file, comments included, with root set to the root in effect. The installer writes this,
// because the kubelet will not have the installer's STOWAGE_ROOT.
func (p Pool) Text() ([]byte, error) {
	var root yaml.Node
	root.SetString(p.Root)
	top := *p.document.Content[0]
	top.Content = slices.Clone(top.Content)
	if i := indexOfKey(&top, "root"); i >= 0 {
		expandAliases(&top, top.Content[i+1])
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

// expandAliases spells out each alias of a value that is about to be replaced, and whose anchor goes with it.
func expandAliases(within, anchored *yaml.Node) {
	for _, node := range within.Content {
		if node.Alias == anchored {
			*node = yaml.Node{Kind: anchored.Kind, Style: anchored.Style, Tag: anchored.Tag, Value: anchored.Value}
		}
		expandAliases(node, anchored)
	}
}

func indexOfKey(node *yaml.Node, name string) int {
	for i := 0; i < len(node.Content); i += 2 {
		if _, err := keys(name).Find(node.Content[i].Value); err == nil {
			return i
		}
	}
	return -1
}

package manifests

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"stowage/backends"
	"stowage/driver/pool"
)

const (
	// DefaultImage is the tag of the archive that `make image` writes.
	DefaultImage = "stowage:dev"

	// DefaultNamespace is the namespace of the agents.
	DefaultNamespace = "stowage"

	// DefaultPort is the metrics port. It avoids the CSI sidecars' ports, the NodePort range and Linux's ephemeral
	// ports.
	DefaultPort = 29808

	// csiSuffix ends the name of a pool's CSI class.
	csiSuffix = "-csi"

	// nameLabel is on every object, so that `uninstall` can find them.
	nameLabel = "app.kubernetes.io/name"
)

// Config holds an installation's settings. Every field but Pools and Image may be left at zero, for its default.
type Config struct {
	Pools []pool.Pool
	Image string

	// PluginDir is the kubelets' plugin directory. If it is empty, each node detects its own.
	PluginDir string

	// KubeletDir is the kubelets' root directory, for CSI. If it is empty, each node detects its own.
	KubeletDir string

	// SnapshotClasses adds a VolumeSnapshotClass for each pool with CSI. The cluster must have that CRD.
	SnapshotClasses bool

	Namespace string

	// PullSecrets names image pull Secrets in the namespace.
	PullSecrets []string

	// Requests and Limits hold quantities by resource name. Requests are merged over the default ones.
	Requests, Limits map[string]string

	// Tolerations is nil to tolerate every taint, and empty to tolerate none.
	Tolerations []Toleration

	// NodeSelector is merged over the default, which selects Linux nodes.
	NodeSelector map[string]string

	// Port is the port of the metrics.
	Port int

	// DefaultClass names the pool whose class is the cluster's default or, as POOL-csi, its CSI class.
	DefaultClass string

	// ReclaimPolicy is Delete or Retain.
	ReclaimPolicy string

	PodMonitor, PrometheusRule Monitoring
}

// Toleration is a toleration of the agents' pods.
type Toleration struct {
	Key      string `json:"key,omitempty"`
	Operator string `json:"operator,omitempty"`
	Value    string `json:"value,omitempty"`
	Effect   string `json:"effect,omitempty"`
}

// Monitoring configures an object for the Prometheus operator. Labels are those by which a Prometheus selects it.
type Monitoring struct {
	Enabled bool
	Labels  map[string]string
}

func (c Config) withDefaults() Config {
	c.Namespace = cmp.Or(c.Namespace, DefaultNamespace)
	c.Port = cmp.Or(c.Port, DefaultPort)
	c.ReclaimPolicy = cmp.Or(c.ReclaimPolicy, "Delete")
	c.Requests = merged(map[string]string{"cpu": "10m", "memory": "48Mi"}, c.Requests)
	c.NodeSelector = merged(map[string]string{"kubernetes.io/os": "linux"}, c.NodeSelector)
	if c.Tolerations == nil {
		c.Tolerations = []Toleration{{Operator: "Exists"}}
	}
	return c
}

func merged(defaults, given map[string]string) map[string]string {
	maps.Copy(defaults, given)
	return defaults
}

// check validates the configuration. The API server would refuse the same mistakes, but only after kubectl had applied
// the other objects.
func (c Config) check() error {
	switch {
	case c.Image == "" || strings.ContainsAny(c.Image, " \t\r\n"):
		return fmt.Errorf("%s is not an image; give one such as %s", backends.Quote(c.Image), DefaultImage)
	case c.PluginDir != "" && !filepath.IsAbs(c.PluginDir):
		return fmt.Errorf("the plugin directory %s must be an absolute path on the nodes", backends.Quote(c.PluginDir))
	case c.KubeletDir != "" && !filepath.IsAbs(c.KubeletDir):
		return fmt.Errorf("the kubelet's directory %s must be an absolute path on the nodes", backends.Quote(c.KubeletDir))
	case !pool.IsDNSLabel(c.Namespace):
		return fmt.Errorf("the namespace %s must be up to 63 lower-case letters, digits and inner hyphens", backends.Quote(c.Namespace))
	case c.Port < 1 || c.Port > 65535:
		return fmt.Errorf("the port %d is not from 1 to 65535", c.Port)
	case c.ReclaimPolicy != "Delete" && c.ReclaimPolicy != "Retain":
		return fmt.Errorf("the reclaim policy %s is neither Retain nor Delete", backends.Quote(c.ReclaimPolicy))
	}
	for i, secret := range c.PullSecrets {
		if len(validation.IsDNS1123Subdomain(secret)) > 0 {
			return fmt.Errorf("the pull secret %s is not the name of a Secret", backends.Quote(secret))
		}
		if slices.Contains(c.PullSecrets[:i], secret) {
			return fmt.Errorf("the pull secret %q is given twice", secret)
		}
	}
	for _, t := range c.Tolerations {
		if err := t.check(); err != nil {
			return err
		}
	}
	return cmp.Or(c.checkPools(), c.checkResources(), checkLabels("the node selector", c.NodeSelector),
		c.PodMonitor.check("the PodMonitor's labels"), c.PrometheusRule.check("the PrometheusRule's labels"))
}

func (c Config) checkPools() error {
	var names []string
	for _, p := range c.Pools {
		if slices.Contains(names, p.Name) {
			return fmt.Errorf("%s names the pool %q, as an earlier file does; give each pool its own name", p.File, p.Name)
		}
		names = append(names, p.Name)
	}
	for _, p := range c.Pools {
		if !p.CSI {
			continue
		}
		if slices.Contains(names, p.Name+csiSuffix) {
			return fmt.Errorf("the pools %q and %q would both have the class %s; rename one", p.Name, p.Name+csiSuffix, pool.CSIClass(p.Name))
		}
		names = append(names, p.Name+csiSuffix)
	}
	if c.DefaultClass != "" && !slices.Contains(names, c.DefaultClass) {
		return fmt.Errorf("the default class %s is not the name of a pool; give one of: %s", backends.Quote(c.DefaultClass), strings.Join(names, ", "))
	}
	return nil
}

func (c Config) checkResources() error {
	// Allow no "m" suffix for bytes: Kubernetes would read 48m as 48 thousandths of a byte.
	bytes := regexp.MustCompile(`^[0-9]*\.?[0-9]+([kMGT]|[KMGT]i)?$`)
	forms := map[string]*regexp.Regexp{"cpu": regexp.MustCompile(`^[0-9]*\.?[0-9]+m?$`), "memory": bytes, "ephemeral-storage": bytes}
	for _, amounts := range []map[string]string{c.Requests, c.Limits} {
		for name, amount := range amounts {
			if forms[name] == nil {
				return fmt.Errorf("the resource %s is not cpu, memory or ephemeral-storage", backends.Quote(name))
			}
			if !forms[name].MatchString(amount) {
				return fmt.Errorf("%s is not an amount of %s; write it as in cpu=10m,memory=48Mi", backends.Quote(amount), name)
			}
		}
	}
	for name, limit := range c.Limits {
		if request := resource.MustParse(cmp.Or(c.Requests[name], "0")); request.Cmp(resource.MustParse(limit)) > 0 {
			return fmt.Errorf("the %s limit %s is below the request %s; raise the limit, or lower the request", name, limit, c.Requests[name])
		}
	}
	return nil
}

func (t Toleration) check() error {
	switch {
	case !slices.Contains([]string{"", "NoSchedule", "PreferNoSchedule", "NoExecute"}, t.Effect):
		return fmt.Errorf("a toleration's effect is NoSchedule, PreferNoSchedule or NoExecute, not %s", backends.Quote(t.Effect))
	case !slices.Contains([]string{"", "Equal", "Exists"}, t.Operator):
		return fmt.Errorf("a toleration's operator is Equal or Exists, not %s", backends.Quote(t.Operator))
	case t.Operator == "Exists" && t.Value != "":
		return fmt.Errorf("a toleration with the operator Exists cannot have the value %s", backends.Quote(t.Value))
	case t.Operator == "Exists" && t.Key == "":
		return nil
	}
	return checkLabels("a toleration", map[string]string{t.Key: t.Value})
}

func (m Monitoring) check(what string) error {
	if _, found := m.Labels[nameLabel]; found {
		return fmt.Errorf("%s: %s is always stowage; leave it out", what, nameLabel)
	}
	return checkLabels(what, m.Labels)
}

func checkLabels(what string, labels map[string]string) error {
	for key, value := range labels {
		if len(validation.IsQualifiedName(key)) > 0 {
			return fmt.Errorf("%s: %s is not a valid key, such as disk or example.com/disk", what, backends.Quote(key))
		}
		if len(validation.IsValidLabelValue(value)) > 0 {
			return fmt.Errorf("%s: the value %s must be up to 63 letters and digits, with any of -_. between them", what, backends.Quote(value))
		}
	}
	return nil
}

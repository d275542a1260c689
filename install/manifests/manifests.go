// Package manifests writes the objects that install Stowage in a cluster. The Helm chart produces the same objects, and
// tests/e2e/chart checks that the two agree.
package manifests

import (
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"encoding/json"
	"io"
	"strings"
	"text/template"

	"stowage/backends"
	"stowage/driver/pool"
	"stowage/install"
)

//go:embed manifests.yaml.tmpl
var source string

// view is the template's data.
type view struct {
	Config
	Pools []poolView

	// Digest is a hash of all pools. It is on the pod template, so that changing a pool restarts the agents.
	Digest string

	// Shared lists the provisioners of the pools that are not node-local.
	Shared []string

	// Attaching lists the drivers of the pools with `attach: controller`, which pods may not use inline.
	Attaching []string

	// HasCSI is set if any pool has a CSI driver, and HasCSIAttaching if any of those attaches.
	HasCSI, HasCSIAttaching bool

	Alerts string
}

type poolView struct {
	Name, Class, Text      string
	NodeLocal, WaitsForPod bool
	Grows, Attaches        bool

	// CSIDriver is empty for a pool that has none.
	CSIDriver, CSIClass string
}

// Write writes the manifests as YAML. It writes nothing if the configuration is invalid.
func Write(w io.Writer, c Config) error {
	c = c.withDefaults()
	if err := c.check(); err != nil {
		return err
	}
	v := view{Config: c, Alerts: install.Alerts}
	digest := sha256.New()
	for _, p := range c.Pools {
		text, err := p.Text()
		if err != nil {
			return err
		}
		digest.Write(text)
		local := p.Kind.Reach == backends.OwnNode
		row := poolView{
			Name: p.Name, Class: pool.Provisioner(p.Name), Text: string(text),
			NodeLocal: local, WaitsForPod: local || p.Kind.Zoned, Grows: !p.Kind.FixedSize, Attaches: p.ControllerAttaches,
		}
		if p.CSI {
			row.CSIDriver, row.CSIClass = pool.CSIDriver(p.Name), pool.CSIClass(p.Name)
			v.HasCSI, v.HasCSIAttaching = true, v.HasCSIAttaching || p.ControllerAttaches
		}
		v.Pools = append(v.Pools, row)
		if !local {
			v.Shared = append(v.Shared, pool.Provisioner(p.Name))
		}
		if p.ControllerAttaches {
			v.Attaching = append(v.Attaching, p.Driver())
		}
	}
	v.Digest = hex.EncodeToString(digest.Sum(nil))
	functions := template.FuncMap{"quote": quote, "indent": indent}
	return template.Must(template.New("").Funcs(functions).Parse(source)).Execute(w, v)
}

// quote encodes a value as JSON, so that a user's text stays one YAML string whatever it contains, even within a list
// or a map.
func quote(value any) (string, error) {
	quoted, err := json.Marshal(value)
	return string(quoted), err
}

func indent(text string) string {
	return "  " + strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n  ")
}

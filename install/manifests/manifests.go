// Package manifests writes the objects that install Stowage in a cluster.
package manifests

import (
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"text/template"

	"stowage/backends"
	"stowage/driver/pool"
)

// DefaultImage is the tag of the archive that `make image` writes.
const DefaultImage = "stowage:dev"

//go:embed manifests.yaml.tmpl
var source string

// Config is what varies.
type Config struct {
	Pools []pool.Pool
	Image string

	// PluginDir is empty for each node to find its own.
	PluginDir string
}

// view is what the template sees.
type view struct {
	Config
	Pools []poolView

	// Digest changes with any pool, and so restarts the DaemonSet's pods.
	Digest string

	AnyShared bool

	// Attaching has the drivers that pods may not use inline.
	Attaching []string
}

type poolView struct {
	Name, Class, Text string
	NodeLocal, Zoned  bool
}

// Write writes nothing unless the whole is valid.
func Write(w io.Writer, c Config) error {
	if c.Image == "" || strings.ContainsAny(c.Image, " \t\r\n") {
		return fmt.Errorf("%s is not an image; give one such as %s", backends.Quote(c.Image), DefaultImage)
	}
	if c.PluginDir != "" && !filepath.IsAbs(c.PluginDir) {
		return fmt.Errorf("the plugin directory %s must be an absolute path on the nodes", backends.Quote(c.PluginDir))
	}
	v := view{Config: c}
	digest := sha256.New()
	for _, p := range c.Pools {
		if slices.ContainsFunc(v.Pools, func(other poolView) bool { return other.Name == p.Name }) {
			return fmt.Errorf("%s names the pool %q, as an earlier file does; give each pool its own name", p.File, p.Name)
		}
		text, err := p.Text()
		if err != nil {
			return err
		}
		digest.Write(text)
		local := p.Kind.Reach == backends.OwnNode
		v.Pools = append(v.Pools, poolView{Name: p.Name, Class: pool.Provisioner(p.Name), Text: string(text), NodeLocal: local, Zoned: p.Kind.Zoned})
		v.AnyShared = v.AnyShared || !local
		if p.ControllerAttaches {
			v.Attaching = append(v.Attaching, p.Driver())
		}
	}
	v.Digest = hex.EncodeToString(digest.Sum(nil))
	return template.Must(template.New("").Funcs(template.FuncMap{"quote": quote}).Parse(source)).Execute(w, v)
}

// quote keeps a user's text one YAML string, whatever it holds.
func quote(text string) (string, error) {
	quoted, err := json.Marshal(text)
	return string(quoted), err
}

package pool

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"stowage/backends"
	"stowage/backends/all"
)

// maxNameLength keeps "stowage-NAME" a valid label value.
const maxNameLength = 55

// Parse parses the text of a pool's file. It works on YAML nodes rather than a struct, so that errors have line
// numbers, and values stay as they were typed whatever their YAML type.
func Parse(text []byte) (Pool, error) { return ParseWith(text, all.Kinds()) }

// ParseWith is Parse for a pool whose backend is one of kinds, which need not be built into the driver.
func ParseWith(text []byte, kinds []backends.Kind) (Pool, error) {
	document, err := onlyDocument(text)
	if err != nil {
		return Pool{}, err
	}
	top, err := readMapping(document.Content[0], keys("name", "backend", "root", "settings", "attach", "inline", "timeout", "nodes", "backup", "csi"))
	if err != nil {
		return Pool{}, err
	}
	for _, required := range []string{"name", "backend"} {
		if top[required] == nil {
			return Pool{}, fmt.Errorf("%s is missing; a pool needs at least `name: local` and `backend: image`, or the like", required)
		}
	}
	p := Pool{Root: defaultRoot, Timeout: DefaultTimeout, document: document}
	if err := cmp.Or(
		top.scalar("name", p.setName),
		top.scalar("backend", func(text string) error { return p.setKind(text, kinds) }),
		top.scalar("root", p.setRoot),
		top.scalar("timeout", p.setTimeout),
		top.scalar("csi", p.setCSI),
		p.readNodes(top["nodes"]),
		p.readBackup(top["backup"]),
	); err != nil {
		return Pool{}, err
	}
	// These depend on the backend.
	if err := cmp.Or(top.scalar("attach", p.setAttach), p.readSettings(top["settings"]), p.readInline(top["inline"])); err != nil {
		return Pool{}, err
	}
	return p, nil
}

func onlyDocument(text []byte) (*yaml.Node, error) {
	var found *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		document := new(yaml.Node)
		switch err := decoder.Decode(document); {
		case errors.Is(err, io.EOF) && found == nil:
			return nil, errors.New("it is empty; a pool needs at least a name and a backend")
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil && bytes.Contains(text, []byte("\n\t")):
			return nil, fmt.Errorf("%w; indent with spaces, not tabs", err)
		case err != nil && bytes.Contains(text, []byte("\u00a0")):
			return nil, fmt.Errorf("%w; the file has a non-breaking space, as text copied from a web page may; replace it with a plain one", err)
		case err != nil:
			return nil, err
		case isNull(document.Content[0]):
		case found != nil:
			return nil, fmt.Errorf("line %d starts a second document; give each pool its own file", document.Line)
		default:
			found = document
		}
	}
}

// isName reports whether text may name a pool.
func isName(text string) bool { return len(text) <= maxNameLength && IsDNSLabel(text) }

// IsDNSLabel reports whether text has the form of a namespace's name.
func IsDNSLabel(text string) bool {
	return text != "" && len(text) <= 63 && strings.Trim(text, "-") == text &&
		strings.Trim(text, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

func (p *Pool) setName(text string) error {
	if !isName(text) {
		return fmt.Errorf("%s must be up to %d lower-case letters, digits and inner hyphens", backends.Quote(text), maxNameLength)
	}
	p.Name = text
	return nil
}

func (p *Pool) setKind(text string, kinds []backends.Kind) error {
	var names []string
	for _, kind := range kinds {
		if kind.Name == strings.ToLower(text) {
			p.Kind, p.ControllerAttaches = kind, kind.AttachesRemotely
			return nil
		}
		names = append(names, kind.Name)
	}
	return fmt.Errorf("%s is not one of %s", backends.Quote(text), strings.Join(names, ", "))
}

func (p *Pool) setRoot(text string) error {
	if !filepath.IsAbs(text) {
		return fmt.Errorf("%s must be an absolute path, such as %s", backends.Quote(text), defaultRoot)
	}
	p.Root = filepath.Clean(text)
	return nil
}

func (p *Pool) setTimeout(text string) (err error) {
	if p.Timeout, err = time.ParseDuration(text); err != nil || p.Timeout < time.Second {
		return fmt.Errorf("%s must be a second or more, with its unit, such as 90s or 5m", backends.Quote(text))
	}
	return nil
}

func (p *Pool) setCSI(text string) error {
	value, err := backends.ParseBool(text)
	p.CSI = value == "true"
	return err
}

func (p *Pool) setAttach(text string) error {
	switch strings.ToLower(text) {
	case "node":
		p.ControllerAttaches = false
	case "controller":
		if !p.Kind.Block {
			return fmt.Errorf("the backend %s has no devices to attach; remove the key", p.Kind.Name)
		}
		if !p.Kind.AttachesRemotely && p.Kind.Reach != backends.OwnNode {
			return fmt.Errorf("only the node itself can attach a volume of the backend %s; remove the key", p.Kind.Name)
		}
		p.ControllerAttaches = true
	default:
		return fmt.Errorf("%s is neither node nor controller", backends.Quote(text))
	}
	return nil
}

func (p *Pool) readSettings(node *yaml.Node) error {
	settings, err := readMapping(node, p.Kind.Options)
	if err != nil {
		return err
	}
	p.Settings = backends.Values{}
	for _, option := range p.Kind.Options {
		switch given := settings[option.Name]; {
		case option.Scope == backends.InTreeScope: // skipped, since it may share its name with a setting
		case given != nil && option.Scope != backends.PoolScope:
			return fmt.Errorf("line %d: %s is chosen for each volume; move it to the StorageClass's parameters", given.Line, option.Name)
		case given != nil && option.List:
			values := items(given)
			for i := range values {
				if values[i], err = option.Check(values[i]); err != nil {
					return fmt.Errorf("line %d: %s: %w", given.Line, option.Name, err)
				}
			}
			p.Settings[option.Name] = strings.Join(values, ",")
		case given != nil:
			if err := settings.scalar(option.Name, func(text string) error { return p.setOption(option, text) }); err != nil {
				return err
			}
		case option.Scope == backends.PoolScope:
			p.Settings[option.Name] = option.Default
		}
		if option.Required && p.Settings[option.Name] == "" {
			return fmt.Errorf("the backend %s needs %s under settings", p.Kind.Name, option.Name)
		}
	}
	return nil
}

func (p *Pool) setOption(option backends.Option, text string) (err error) {
	p.Settings[option.Name], err = option.Check(text)
	return err
}

func (p *Pool) readInline(node *yaml.Node) error {
	if node != nil || p.Kind.InlineByDefault {
		p.Inline.Namespaces = []string{"*"}
	}
	inline, err := readMapping(node, keys("namespaces", "maxSize", "maxTotal"))
	if err != nil {
		return err
	}
	if list := inline["namespaces"]; list != nil {
		p.Inline.Namespaces = items(list)
		for _, namespace := range p.Inline.Namespaces {
			if namespace != "*" && !IsDNSLabel(namespace) {
				return fmt.Errorf(`line %d: namespaces: %s is neither a namespace nor "*"`, list.Line, backends.Quote(namespace))
			}
		}
	}
	size := func(into *int64) func(string) error {
		return func(text string) (err error) {
			*into, err = backends.ParseTypedSize(text)
			return err
		}
	}
	return cmp.Or(inline.scalar("maxSize", size(&p.Inline.MaxSize)), inline.scalar("maxTotal", size(&p.Inline.MaxTotal)))
}

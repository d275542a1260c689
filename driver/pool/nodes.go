package pool

import (
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"stowage/backends"
)

// Labels are the labels that a node must all have in order to get the pool.
type Labels map[string]string

// Match reports whether a node with these labels has all of l.
func (l Labels) Match(node map[string]string) bool {
	for key, want := range l {
		if value, found := node[key]; !found || value != want {
			return false
		}
	}
	return true
}

// readNodes parses the section nodes. It checks Kubernetes' label syntax itself, because the driver does not link
// Kubernetes' libraries.
func (p *Pool) readNodes(node *yaml.Node) error {
	if node == nil {
		return nil
	}
	if node.Kind != yaml.MappingNode {
		return fmt.Errorf("line %d: nodes takes labels, such as {disk: nvme}, or {kubernetes.io/hostname: NAME} for one node", node.Line)
	}
	const name = `[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?`
	validKey := regexp.MustCompile(`^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?` + name + `$`)
	validValue := regexp.MustCompile(`^(` + name + `)?$`)
	p.Nodes = Labels{}
	for i := 0; i < len(node.Content); i += 2 {
		key, value := node.Content[i], node.Content[i+1]
		if value.Kind == yaml.AliasNode {
			value = value.Alias
		}
		_, twice := p.Nodes[key.Value]
		switch {
		case strings.ContainsAny(key.Value, "=:"):
			return fmt.Errorf("line %d: nodes: write %s as `key: value`, with a space after the colon", key.Line, backends.Quote(key.Value))
		case !validKey.MatchString(key.Value):
			return fmt.Errorf("line %d: nodes: %s is not the key of a label", key.Line, backends.Quote(key.Value))
		case twice:
			return fmt.Errorf("line %d: nodes: %s is given twice, and a node has only one value for it; remove one", key.Line, key.Value)
		case value.Kind != yaml.ScalarNode:
			return fmt.Errorf("line %d: nodes: %s takes one value, not a list or a block; give the nodes a label that they share", key.Line, key.Value)
		case isNull(value):
			return fmt.Errorf(`line %d: nodes: %s has no value; write "" for a label whose value is empty`, key.Line, key.Value)
		case !validValue.MatchString(value.Value):
			return fmt.Errorf("line %d: nodes: %s is not the value of a label", key.Line, backends.Quote(value.Value))
		}
		p.Nodes[key.Value] = value.Value
	}
	return nil
}

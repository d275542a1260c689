package pool

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"stowage/backends"
)

// mapping is a YAML mapping whose keys have all been checked. Keys with a null value are left out.
type mapping map[string]*yaml.Node

func keys(names ...string) backends.Options {
	table := make(backends.Options, len(names))
	for i, name := range names {
		table[i].Name = name
	}
	return table
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func readMapping(node *yaml.Node, known backends.Options) (mapping, error) {
	found := mapping{}
	if node == nil {
		return found, nil
	}
	if node.Kind != yaml.MappingNode {
		return nil, fmt.Errorf("line %d: expected lines of the form `key: value`, with a space after the colon", node.Line)
	}
	lineOf := map[string]int{}
	for i := 0; i < len(node.Content); i += 2 {
		key, value := node.Content[i], node.Content[i+1]
		option, err := known.Find(key.Value)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", key.Line, err)
		}
		if first, twice := lineOf[option.Name]; twice {
			return nil, fmt.Errorf("line %d: %s is already set on line %d; remove one", key.Line, option.Name, first)
		}
		lineOf[option.Name] = key.Line
		if value.Kind == yaml.AliasNode {
			value = value.Alias
		}
		if !isNull(value) {
			found[option.Name] = value
		}
	}
	return found, nil
}

// scalar calls set with the value of key, if the key is present, and adds the line number to any error.
func (m mapping) scalar(key string, set func(text string) error) error {
	node := m[key]
	if node == nil {
		return nil
	}
	if node.Kind != yaml.ScalarNode {
		return fmt.Errorf("line %d: %s takes one value, not a list or a block", node.Line, key)
	}
	if err := set(strings.TrimSpace(node.Value)); err != nil {
		return fmt.Errorf("line %d: %s: %w", node.Line, key, err)
	}
	return nil
}

// items returns the items of a YAML list, or of a comma-separated scalar.
func items(node *yaml.Node) []string {
	var list []string
	if node.Kind != yaml.SequenceNode {
		for item := range strings.SplitSeq(node.Value, ",") {
			list = append(list, strings.TrimSpace(item))
		}
		return list
	}
	for _, item := range node.Content {
		list = append(list, item.Value)
	}
	return list
}

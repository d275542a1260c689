package pool

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"stowage/backends"
)

// block is a YAML mapping whose keys are all known. A key with no value is left out.
type block map[string]*yaml.Node

func keys(names ...string) backends.Options {
	table := make(backends.Options, len(names))
	for i, name := range names {
		table[i].Name = name
	}
	return table
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func readBlock(node *yaml.Node, known backends.Options) (block, error) {
	found := block{}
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

// scalar passes the text of a key to set, if the key is there.
func (b block) scalar(key string, set func(text string) error) error {
	node := b[key]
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

// items reads a list, or one line with commas.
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

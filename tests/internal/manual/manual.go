// Package manual gives tests the README and the pages under docs/.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// Top is the repository's root, as seen from a package directly under tests/.
const Top = "../.."

// Read returns a page.
func Read(t testing.TB, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// Pages returns the path of every page.
func Pages(t testing.TB) []string {
	paths := []string{Top + "/README.md"}
	for _, pattern := range []string{"/docs/*.md", "/docs/*/*.md"} {
		found, err := filepath.Glob(Top + pattern)
		require.NoError(t, err)
		paths = append(paths, found...)
	}
	return paths
}

// Examples returns the code blocks in a language whose start matches a pattern.
// It fails the test if there is none.
func Examples(t testing.TB, language, start string) (examples []string) {
	block := regexp.MustCompile("```" + language + "\n((?:" + start + ")(?s:.*?))```")
	for _, page := range Pages(t) {
		for _, match := range block.FindAllStringSubmatch(Read(t, page), -1) {
			examples = append(examples, match[1])
		}
	}
	require.NotEmpty(t, examples, "no %s example starts with %s", language, start)
	return examples
}

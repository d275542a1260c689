// Package docs holds the manual to the code.
package docs

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/all"
	"stowage/driver/flex"
	"stowage/driver/pool"
)

var update = flag.Bool("update", false, "rewrite the option tables")

const top = "../.."

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func pages(t *testing.T) []string {
	paths := []string{top + "/README.md"}
	for _, pattern := range []string{"/docs/*.md", "/docs/*/*.md"} {
		found, err := filepath.Glob(top + pattern)
		require.NoError(t, err)
		paths = append(paths, found...)
	}
	return paths
}

func TestOptionTablesComeFromTheCode(t *testing.T) {
	tables := map[string]backends.Options{"protocol.md": flex.CommonOptions()}
	for _, kind := range all.Kinds() {
		tables["backends/"+kind.Name+".md"] = kind.Options
	}
	generated := regexp.MustCompile(`(?s)<!-- options -->\n.*<!-- end -->`)
	for page, options := range tables {
		table := "<!-- options -->\n| Option | Set by | Default | Meaning |\n|---|---|---|---|\n"
		for _, o := range options {
			table += fmt.Sprintf("| `%s` | %s | %s | %s |\n", o.Name, o.Scope, o.DefaultText(), o.Help)
		}
		table += "<!-- end -->"
		path := filepath.Join(top, "docs", page)
		if *update {
			require.NoError(t, os.WriteFile(path, []byte(generated.ReplaceAllLiteralString(read(t, path), table)), 0o644))
		}
		require.Equal(t, table, generated.FindString(read(t, path)), "run: go test ./tests/docs -update")
	}
}

func TestEveryExamplePoolIsValid(t *testing.T) {
	var examples int
	for _, page := range pages(t) {
		for _, block := range regexp.MustCompile("(?s)```yaml\n(name: .*?)```").FindAllStringSubmatch(read(t, page), -1) {
			_, err := pool.Parse([]byte(block[1]))
			require.NoError(t, err, page)
			examples++
		}
	}
	require.Positive(t, examples)
}

func TestLinksLeadSomewhere(t *testing.T) {
	punctuation := regexp.MustCompile(`[^a-z0-9 -]`)
	for _, page := range pages(t) {
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)(?:#([^)]+))?\)`).FindAllStringSubmatch(read(t, page), -1) {
			anchors := []string{""}
			for line := range strings.Lines(read(t, filepath.Join(filepath.Dir(page), link[1]))) {
				if strings.HasPrefix(line, "#") {
					anchors = append(anchors, strings.ReplaceAll(strings.TrimSpace(punctuation.ReplaceAllString(strings.ToLower(line), "")), " ", "-"))
				}
			}
			require.Contains(t, anchors, link[2], "%s links to %s", page, link[0])
		}
	}
}

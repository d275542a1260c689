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
	"stowage/tests/internal/manual"
)

var update = flag.Bool("update", false, "rewrite the option tables")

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
		path := filepath.Join(manual.Top, "docs", page)
		if *update {
			require.NoError(t, os.WriteFile(path, []byte(generated.ReplaceAllLiteralString(manual.Read(t, path), table)), 0o644))
		}
		require.Equal(t, table, generated.FindString(manual.Read(t, path)), "run: go test ./tests/docs -update")
	}
}

func TestEveryExamplePoolIsValid(t *testing.T) {
	for _, example := range manual.Examples(t, "yaml", "name: ") {
		_, err := pool.Parse([]byte(example))
		require.NoError(t, err, example)
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	punctuation := regexp.MustCompile(`[^a-z0-9 -]`)
	for _, page := range manual.Pages(t) {
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)(?:#([^)]+))?\)`).FindAllStringSubmatch(manual.Read(t, page), -1) {
			anchors := []string{""}
			for line := range strings.Lines(manual.Read(t, filepath.Join(filepath.Dir(page), link[1]))) {
				if strings.HasPrefix(line, "#") {
					anchors = append(anchors, strings.ReplaceAll(strings.TrimSpace(punctuation.ReplaceAllString(strings.ToLower(line), "")), " ", "-"))
				}
			}
			require.Contains(t, anchors, link[2], "%s links to %s", page, link[0])
		}
	}
}

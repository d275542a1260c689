package docs

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"stowage/tests/internal/manual"
)

var codeSpan = regexp.MustCompile("`([^`]+)`")

// layer is a row of the table in docs/architecture.md. A higher depth is further down the table.
type layer struct {
	name  string
	depth int
}

// readLayers returns the layer of each pattern in the table.
func readLayers(t *testing.T) map[string]layer {
	_, section, _ := strings.Cut(manual.Read(t, manual.Top+"/docs/architecture.md"), "\n## Layers\n")
	section, _, _ = strings.Cut(section, "\n## ")
	layers := map[string]layer{}
	for depth, row := range regexp.MustCompile(`(?m)^\| ([^|]+) \| ([^|]+) \|`).FindAllStringSubmatch(section, -1) {
		for _, pattern := range codeSpan.FindAllStringSubmatch(row[2], -1) {
			layers[pattern[1]] = layer{row[1], depth}
		}
	}
	return layers
}

func layerOf(t *testing.T, layers map[string]layer, pkg string) layer {
	found, ok := layers[pkg]
	for dir := pkg; !ok && dir != "."; dir = path.Dir(dir) {
		found, ok = layers[dir+"/..."]
	}
	require.True(t, ok, "no layer in docs/architecture.md has the package %s", pkg)
	return found
}

// productImports returns the packages of this module that each package outside tests/ imports, under any build tags.
func productImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	require.NoError(t, fs.WalkDir(os.DirFS(manual.Top), ".", func(name string, _ fs.DirEntry, err error) error {
		top, _, isNested := strings.Cut(name, "/")
		if isNested && !slices.Contains([]string{"backends", "driver", "install"}, top) {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path.Join(manual.Top, name), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range file.Imports {
			if imported, ok := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "stowage/"); ok {
				imports[path.Dir(name)] = append(imports[path.Dir(name)], imported)
			}
		}
		return nil
	}))
	return imports
}

func TestImportsFollowTheLayers(t *testing.T) {
	layers, imports := readLayers(t), productImports(t)
	require.Contains(t, imports["backends/all"], "backends/image")
	for pkg, list := range imports {
		for _, imported := range list {
			if pkg == "backends/backendtest" && imported == "tests/sandbox" {
				continue
			}
			from, to := layerOf(t, layers, pkg), layerOf(t, layers, imported)
			assert.LessOrEqual(t, from.depth, to.depth, "%s (%s) imports %s (%s), which is in a layer above it", pkg, from.name, imported, to.name)
			isBackend := imported != "backends" && slices.Contains(imports["backends/all"], imported)
			assert.False(t, isBackend && pkg != "backends/all", "%s imports the backend %s", pkg, imported)
		}
	}
}

// The page cites code as "`engine/mount.go`: `mount`", with paths below driver/ or driver/kube/internal/.
func TestTheArchitectureCitesFunctionsThatExist(t *testing.T) {
	citations := regexp.MustCompile("`([\\w/]+\\.go)`:\\s+`(\\w+)`").FindAllStringSubmatch(manual.Read(t, manual.Top+"/docs/architecture.md"), -1)
	require.NotEmpty(t, citations)
	for _, citation := range citations {
		name, function := path.Join(manual.Top, "driver", citation[1]), citation[2]
		if _, err := os.Stat(name); err != nil {
			name = path.Join(manual.Top, "driver/kube/internal", citation[1])
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		if assert.NoError(t, err, "docs/architecture.md cites %s", citation[1]) {
			assert.True(t, slices.ContainsFunc(file.Decls, func(decl ast.Decl) bool {
				f, ok := decl.(*ast.FuncDecl)
				return ok && f.Name.Name == function
			}), "docs/architecture.md cites %s, which %s does not have", function, citation[1])
		}
	}
}

// The example is compiled and run through the conformance suite where it lies.
func TestTheExampleBackendIsShownAsItIs(t *testing.T) {
	page := manual.Top + "/docs/writing-a-backend.md"
	for file, start := range map[string]string{"example.go": "// Package example ", "example_test.go": "package example_test\n"} {
		shown := regexp.MustCompile("(?s)```go\n" + start + ".*?```")
		block := "```go\n" + manual.Read(t, manual.Top+"/backends/internal/example/"+file) + "```"
		if *update {
			require.NoError(t, os.WriteFile(page, []byte(shown.ReplaceAllLiteralString(manual.Read(t, page), block)), 0o644))
		}
		require.Equal(t, block, shown.FindString(manual.Read(t, page)), "run: go test ./tests/docs -update")
	}
}

//go:build e2e

package chart

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/all"
	"stowage/driver/pool"
)

var update = flag.Bool("update", false, "rewrite the chart's table of backends")

// poolOf returns the least pool of a backend, with more keys if given.
func poolOf(t *testing.T, kind backends.Kind, name, more string) string {
	var settings []string
	for _, option := range kind.Options {
		if !option.Required {
			continue
		}
		samples := []string{"sample", "storage.example:7861", "https://storage.example", "/etc/sample"}
		i := slices.IndexFunc(samples, func(sample string) bool { _, err := option.Check(sample); return err == nil })
		require.NotEqual(t, -1, i, "no sample suits %s of %s", option.Name, kind.Name)
		settings = append(settings, fmt.Sprintf("%s: %q", option.Name, samples[i]))
	}
	return fmt.Sprintf("{name: %s, backend: %s, settings: {%s}, %s}", name, kind.Name, strings.Join(settings, ", "), more)
}

// attachModes returns those that a backend allows, the default first.
func attachModes(t *testing.T, kind backends.Kind) []string {
	p, err := pool.Parse([]byte(poolOf(t, kind, "a", "")))
	require.NoError(t, err)
	modes := []string{"node", "controller"}
	if p.ControllerAttaches {
		slices.Reverse(modes)
	}
	return slices.DeleteFunc(modes, func(mode string) bool {
		_, err := pool.Parse([]byte(poolOf(t, kind, "a", "attach: "+mode)))
		return err != nil
	})
}

func TestTheTableOfBackendsComesFromTheCode(t *testing.T) {
	const command = "go test -tags e2e ./tests/e2e/chart -run Table -update"
	table := "# What the templates know of each backend. The first way to attach is the default.\n# Written by: " + command + "\n"
	for _, kind := range all.Kinds() {
		var settings, required []string
		for _, option := range kind.Options {
			if option.Scope == backends.PoolScope {
				settings = append(settings, option.Name)
			}
			if option.Required {
				required = append(required, option.Name)
			}
		}
		table += fmt.Sprintf("%s:\n  nodeLocal: %t\n  zoned: %t\n  fixedSize: %t\n  attach: [%s]\n  settings: [%s]\n  required: [%s]\n",
			kind.Name, kind.Reach == backends.OwnNode, kind.Zoned, kind.FixedSize,
			strings.Join(attachModes(t, kind), ", "), strings.Join(settings, ", "), strings.Join(required, ", "))
	}
	const file = chartDir + "/backends.yaml"
	if *update {
		require.NoError(t, os.WriteFile(file, []byte(table), 0o644))
	}
	committed, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Equal(t, table, string(committed), "run: "+command)
}

func TestBothWaysAgreeOnEveryBackend(t *testing.T) {
	for _, kind := range all.Kinds() {
		t.Run(kind.Name, func(t *testing.T) {
			pools := []string{poolOf(t, kind, "plain", ""), poolOf(t, kind, "chosen", "nodes: {disk: nvme}")}
			for _, mode := range attachModes(t, kind) {
				pools = append(pools, poolOf(t, kind, mode, "attach: "+mode))
			}
			class := both(t, pools, "", "")["StorageClass/stowage-plain"]
			p, err := pool.Parse([]byte(pools[0]))
			require.NoError(t, err)
			backend, err := p.Backend(nil)
			require.NoError(t, err)
			_, grows := backend.(backends.Grower)
			require.Equal(t, grows, field[bool](t, class, "allowVolumeExpansion"), "Kubernetes accepts a growth without asking the driver")
		})
	}
}

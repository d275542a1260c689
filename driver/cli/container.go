package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/internal/managed"
	"stowage/driver/pool"
)

// enterNode changes root to the node's filesystem if this process runs in the agent's container, whose own files would
// give wrong answers. It returns the agent's directory of pool files, or nil outside that container.
func enterNode() (*os.File, error) {
	root := os.Getenv(managed.RootVariable)
	if root == "" {
		return nil, nil
	}
	pools, err := os.Open(managed.PoolDir)
	if err == nil {
		err = unix.Chroot(root)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot enter the node, whose root %s says is at %s: %w", managed.RootVariable, root, err)
	}
	if err := os.Unsetenv(managed.RootVariable); err != nil {
		return nil, err
	}
	return pools, os.Chdir("/")
}

// findPool returns the function that finds a command's pool. In the agent's container, --pool may be left out if the
// agent has only one pool, and install reads the agent's pool file instead of the installed one.
func (p *program) findPool(c *cli.Context) func() (pool.Pool, error) {
	search := p.search(c.String("pool"), c.String("plugin-dir"))
	if p.agentPools == nil {
		return search.Find
	}
	return func() (pool.Pool, error) {
		dir := fmt.Sprint("/proc/self/fd/", p.agentPools.Fd())
		names, err := pool.NamesIn(dir)
		if err != nil {
			return pool.Pool{}, err
		}
		if search.Choice == "" && len(names) != 1 {
			return pool.Pool{}, backends.ErrInvalid.Errorf("say which pool with --pool; the agent has [%s]", strings.Join(names, ", "))
		}
		if search.Choice == "" {
			search.Choice = names[0]
		}
		for _, name := range names {
			if name == search.Choice && c.Command.Name == "install" {
				search.Choice = dir + "/" + name + ".yaml"
			}
		}
		found, err := search.Find()
		if err == nil && found.File == "" {
			err = backends.ErrInvalid.Errorf("the pool %q is not installed on this node; `kubectl stowage df` shows where it is", found.Name)
		}
		return found, err
	}
}

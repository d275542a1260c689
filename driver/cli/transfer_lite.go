//go:build lite

package cli

import "github.com/urfave/cli/v2"

// transferCommands are run only in the agent's container, which has the full build.
func (p *program) transferCommands() []*cli.Command { return nil }

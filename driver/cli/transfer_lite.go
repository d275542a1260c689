//go:build lite

package cli

import "github.com/urfave/cli/v2"

// transferCommands returns none in the lite build. They are run only in the agent's container, which has the full
// build.
func (p *program) transferCommands() []*cli.Command { return nil }

package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"

	"stowage/backends"
)

// completionScripts are templates for static scripts that list every word. The library's own completion would run the
// driver with a special last argument, which a verb would take for a real one and act on.
var completionScripts = map[string]struct{ head, row, tail string }{
	"bash": {
		head: `_stowage() {
	local words path='' current=${COMP_WORDS[COMP_CWORD]} i
	for ((i = 1; i < COMP_CWORD; i++)); do
		case ${COMP_WORDS[i]} in
		--pool) ((++i < COMP_CWORD)) || return 0 ;;
		*) [[ -n $path && $path != snapshot && $path != backup ]] || path+=${path:+ }${COMP_WORDS[i]} ;;
		esac
	done
	case $path in
`,
		row: "\t'%s') words='%s' ;;\n",
		tail: `	esac
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -o default -F _stowage stowage stowage-lite
`,
	},
	"zsh": {
		head: `#compdef stowage stowage-lite
local route='' offer i
for ((i = 2; i < CURRENT; i++)); do
	case $words[i] in
	--pool) ((++i < CURRENT)) || { _files; return } ;;
	*) [[ -n $route && $route != snapshot && $route != backup ]] || route+=${route:+ }$words[i] ;;
	esac
done
case $route in
`,
		row:  "'%s') offer='%s' ;;\n",
		tail: "esac\ncompadd -- ${=offer} || _files\n",
	},
}

type script struct {
	Text string `json:"script"`
}

func (s script) Print(w io.Writer) { fmt.Fprintf(w, "%s", strings.ReplaceAll(s.Text, "\t", "  ")) }

func (p *program) completion(c *cli.Context) (report, error) {
	form, known := completionScripts[c.Args().First()]
	if !known {
		return nil, backends.ErrInvalid.Errorf("there is completion for bash and zsh, not for %s", backends.Quote(c.Args().First()))
	}
	text := form.head
	var describe func(path string, flags []cli.Flag, commands []*cli.Command)
	describe = func(path string, flags []cli.Flag, commands []*cli.Command) {
		words := []string{"--help"}
		for _, flag := range flags {
			words = append(words, "--"+flag.Names()[0])
		}
		for _, command := range commands {
			words = append(words, command.Name)
			describe(strings.TrimSpace(path+" "+command.Name), command.Flags, command.Subcommands)
		}
		text += fmt.Sprintf(form.row, path, strings.Join(words, " "))
	}
	app := p.app()
	describe("", app.Flags, app.VisibleCommands())
	return script{text + form.tail}, nil
}

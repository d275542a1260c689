// Package commandline is what Stowage's programs add to urfave/cli: flags after operands, reports as text or JSON, and
// output that is safe for a terminal.
package commandline

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"
)

// Version is set by the linker.
var Version = "dev"

// Report is what a command found or did. With -o json, the value itself is encoded.
type Report interface {
	// Print writes the report as text. Tabs separate columns. Text from untrusted sources must go through Printf.
	Print(w io.Writer)
}

// OutputFlag returns the flag -o, which Write reads.
func OutputFlag() cli.Flag {
	return &cli.StringFlag{Name: "output", Aliases: []string{"o"}, Value: "text", Usage: "the `FORMAT`: text or json"}
}

// CheckOutput fails unless Write knows the format that -o names.
func CheckOutput(c *cli.Context) error {
	if format := c.String("output"); format != "text" && format != "json" {
		return fmt.Errorf("-o takes text or json, not %q", format)
	}
	return nil
}

// WantsJSON reports whether -o asks for JSON.
func WantsJSON(c *cli.Context) bool { return c.String("output") == "json" }

// Write prints a report in the format that -o names.
func Write(c *cli.Context, r Report) error {
	if WantsJSON(c) {
		return WriteJSON(c.App.Writer, r, "  ")
	}
	columns := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
	r.Print(columns)
	return columns.Flush()
}

// level is the program or one command: its flags, and the words that FlagsFirst has assigned to it.
type level struct {
	flags []cli.Flag
	words []string
}

// FlagsFirst reorders args so that each flag directly follows the command that defines it. Users can then type
// `describe data -o json`, although urfave/cli stops parsing flags at the first operand. Whatever follows an unknown
// command, or one that parses no flags, is left as it is.
func FlagsFirst(app *cli.App, args []string) []string {
	levels := []level{{app.Flags, args[:1:1]}}
	commands := app.Commands
	var operands []string
	rest := args[1:]
	for len(rest) > 0 {
		word := rest[0]
		if word == "--" {
			operands, rest = append(operands, rest[1:]...), nil
		} else if strings.HasPrefix(word, "-") && word != "-" {
			rest = placeFlag(levels, rest)
		} else if len(commands) == 0 {
			operands, rest = append(operands, word), rest[1:]
		} else if i := slices.IndexFunc(commands, func(c *cli.Command) bool { return c.HasName(word) }); i >= 0 && !commands[i].SkipFlagParsing {
			levels = append(levels, level{commands[i].Flags, []string{word}})
			commands, rest = commands[i].Subcommands, rest[1:]
		} else {
			break
		}
	}
	var arranged []string
	for _, l := range levels {
		arranged = append(arranged, l.words...)
	}
	if len(operands) > 0 {
		arranged = append(arranged, "--")
	}
	return slices.Concat(arranged, operands, rest)
}

// placeFlag assigns the flag in words[0], with its value, to its level, and returns the remaining words.
func placeFlag(levels []level, words []string) []string {
	word, width, owner := words[0], 1, len(levels)-1
	if word == "-ojson" || word == "-oyaml" { // kubectl accepts these spellings
		word = "-o=" + word[2:]
	}
	name, _, hasValue := strings.Cut(strings.TrimLeft(word, "-"), "=")
	for i, l := range levels {
		for _, flag := range l.flags {
			if !slices.Contains(flag.Names(), name) {
				continue
			}
			owner = i
			if _, isSwitch := flag.(*cli.BoolFlag); !isSwitch && !hasValue {
				width = min(2, len(words))
			}
		}
	}
	levels[owner].words = append(append(levels[owner].words, word), words[1:width]...)
	return words[width:]
}

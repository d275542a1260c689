package archive

import (
	"fmt"
	"io"

	"stowage/backends"
	"stowage/driver/internal/commandline"
)

// Contents summarises what an export or an import transferred.
type Contents struct {
	Entries int64 `json:"entries"`
	Bytes   int64 `json:"bytes"`

	// Notes are the first of the things that could not be preserved exactly. NoteCount counts all of them.
	Notes     []Note `json:"notes"`
	NoteCount int    `json:"noteCount"`
}

// Note is one thing that could not be preserved exactly.
type Note struct {
	Path    string `json:"path"`
	Problem string `json:"problem"`
}

// NewContents returns Contents whose Notes are encoded as [] and not as null.
func NewContents() Contents { return Contents{Notes: []Note{}} }

// Note records a note. It is meant for Options.Note.
func (c *Contents) Note(path, problem string) {
	const most = 100
	if c.NoteCount++; len(c.Notes) < most {
		c.Notes = append(c.Notes, Note{path, problem})
	}
}

// Summary gives the size and the number of entries.
func (c Contents) Summary() string {
	size := backends.FormatSize(c.Bytes)
	if c.Bytes < 1024 {
		size += " bytes"
	}
	return fmt.Sprintf("%s in %d entries", size, c.Entries)
}

// PrintNotes writes one line for each note.
func (c Contents) PrintNotes(w io.Writer) {
	for _, n := range c.Notes {
		commandline.Printf(w, "\"%s\": %s\n", n.Path, n.Problem)
	}
	if more := c.NoteCount - len(c.Notes); more > 0 {
		fmt.Fprintf(w, "and %d more such\n", more)
	}
}

// Exported is the report of an export.
type Exported struct {
	Volume string `json:"volume"`
	File   string `json:"file"`
	Live   bool   `json:"live"`

	// Length is the archive's length in bytes, so that a reader of a pipe can check that all of it arrived.
	Length int64 `json:"length"`
	Contents
}

// Print writes the report as text.
func (e Exported) Print(w io.Writer) {
	source := "a copy of one instant"
	if e.Live {
		source = "the live volume, so what its pods wrote meanwhile may be there in part"
	}
	commandline.Printf(w, "exported %q to %s: %s, from %s\n", e.Volume, e.File, e.Summary(), source)
	e.PrintNotes(w)
}

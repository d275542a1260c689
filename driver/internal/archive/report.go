package archive

import (
	"fmt"
	"io"

	"stowage/backends"
	"stowage/driver/internal/commandline"
)

// Contents is what an export or an import has carried.
type Contents struct {
	Entries int64 `json:"entries"`
	Bytes   int64 `json:"bytes"`

	// Notes are the first of the things that were not kept as they were, and NoteCount counts them all.
	Notes     []Note `json:"notes"`
	NoteCount int    `json:"noteCount"`
}

// Note is one thing that was not kept as it was.
type Note struct {
	Path    string `json:"path"`
	Problem string `json:"problem"`
}

// NewContents has an empty list of notes, which JSON shows as such.
func NewContents() Contents { return Contents{Notes: []Note{}} }

// Note is for Options.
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

// PrintNotes writes a line for each.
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

	// Length is the archive's, by which whoever reads it from a pipe knows that all has arrived.
	Length int64 `json:"length"`
	Contents
}

// Print writes the form for people.
func (e Exported) Print(w io.Writer) {
	source := "a copy of one instant"
	if e.Live {
		source = "the live volume, so what its pods wrote meanwhile may be there in part"
	}
	commandline.Printf(w, "exported %q to %s: %s, from %s\n", e.Volume, e.File, e.Summary(), source)
	e.PrintNotes(w)
}

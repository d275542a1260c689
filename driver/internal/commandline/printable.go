package commandline

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"stowage/backends"
)

// Printable escapes, in Go's syntax, each character that a terminal would interpret or not display.
func Printable(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if quoted := strconv.Quote(text[:size]); r == utf8.RuneError || !unicode.IsGraphic(r) {
			safe.WriteString(quoted[1 : len(quoted)-1])
		} else {
			safe.WriteRune(r)
		}
		text = text[size:]
	}
	return safe.String()
}

// Printf is fmt.Fprintf with Printable applied to every string argument. Only the format can then contribute a tab, a
// newline or an escape code.
func Printf(w io.Writer, format string, args ...any) {
	for i, arg := range args {
		if value := reflect.ValueOf(arg); value.Kind() == reflect.String {
			args[i] = Printable(value.String())
		}
	}
	fmt.Fprintf(w, format, args...)
}

// OneLine returns an error's message as one line that is safe for a terminal.
func OneLine(message string) string { return Printable(strings.ReplaceAll(message, "\n", "; ")) }

// WriteJSON writes a value as JSON that is also safe for a terminal. An empty indent gives one line.
func WriteJSON(w io.Writer, value any, indent string) error {
	var text, safe bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// The encoder escapes only the control characters below a space, so escape the other unprintable ones here.
	for _, r := range text.String() {
		if r < ' ' || unicode.IsGraphic(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := safe.WriteTo(w)
	return err
}

// PrintRemedy writes the line that follows a finding, unless that has been fixed.
func PrintRemedy(w io.Writer, f backends.Finding, fixable bool) {
	switch {
	case f.Severity == backends.Fixed:
	case fixable:
		Printf(w, "  To repair it, %s, or use --fix.\n", f.Remedy)
	default:
		Printf(w, "  To repair it, %s.\n", f.Remedy)
	}
}

// SizeIfKnown formats a size for a table, and nil as "-".
func SizeIfKnown(bytes *int64) string {
	if bytes == nil {
		return "-"
	}
	return backends.FormatSize(*bytes)
}

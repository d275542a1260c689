package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const maxDocumentSize = 1 << 20

// Versioned is embedded by whatever is stored with WriteDocument.
type Versioned struct {
	Version int `json:"version"`

	// stored is the text that was read, from which a write keeps the fields
	// that only a newer Stowage knows.
	stored string
}

func (v *Versioned) header() *Versioned { return v }

// FormatVersion is the version that a kind of document is written in, and the
// newest that can be read. A kind that an older Stowage must no longer use
// overrides it, together with a migration, and leaves the other kinds as they are.
func (*Versioned) FormatVersion() int { return 1 }

// Document is a pointer to a struct that embeds Versioned.
type Document interface {
	header() *Versioned
	FormatVersion() int
}

// WriteDocument replaces path with doc as JSON, atomically.
func WriteDocument(path string, doc Document) error {
	data, err := encodeDocument(doc)
	if err != nil {
		return err
	}
	return ReplaceFile(path, append(data, '\n'), 0o600)
}

func encodeDocument(doc Document) ([]byte, error) {
	doc.header().Version = doc.FormatVersion()
	data, err := json.Marshal(doc)
	stored := []byte(doc.header().stored)
	if err != nil || len(stored) == 0 {
		return data, err
	}
	// The fields that this version knows are those that survive a round trip.
	original := reflect.New(reflect.TypeOf(doc).Elem()).Interface()
	if err := json.Unmarshal(stored, original); err != nil {
		return nil, err
	}
	known, err := json.Marshal(original)
	if err != nil {
		return nil, err
	}
	return keepUnknown(data, stored, known)
}

// keepUnknown adds to a JSON object the fields, at any depth, that stored has and known lacks.
func keepUnknown(object, stored, known json.RawMessage) (json.RawMessage, error) {
	fields, knownFields := fieldsOf(object), fieldsOf(known)
	if fields == nil {
		return object, nil
	}
	for name, value := range fieldsOf(stored) {
		var err error
		switch {
		case fields[name] != nil:
			fields[name], err = keepUnknown(fields[name], value, knownFields[name])
		case knownFields[name] == nil:
			fields[name] = value
		}
		if err != nil {
			return nil, err
		}
	}
	return json.Marshal(fields)
}

// fieldsOf is nil for a value that is not an object.
func fieldsOf(value json.RawMessage) (fields map[string]json.RawMessage) {
	_ = json.Unmarshal(value, &fields)
	return fields
}

// ReadDocument fills doc from a file that WriteDocument wrote.
func ReadDocument(path string, doc Document) error {
	f, err := OpenNoFollow(path, os.O_RDONLY|unix.O_NONBLOCK) // or a pipe in its place would never open
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxDocumentSize))
	if err != nil {
		return err
	}
	if err := decodeDocument(path, data, doc); err != nil {
		return unreadable{err}
	}
	return nil
}

type unreadable struct{ error }

func (u unreadable) Unwrap() error { return u.error }

// IsUnreadable reports whether ReadDocument found a file damaged, or of a newer format.
func IsUnreadable(err error) bool { return errors.As(err, new(unreadable)) }

func decodeDocument(where string, data []byte, doc Document) error {
	// A newer format may not decode, but its version does.
	err := json.Unmarshal(data, doc)
	switch version := doc.header().Version; {
	case version > doc.FormatVersion():
		return backends.ErrConflict.Errorf("%s has format version %d, and this Stowage reads up to %d; install the newer Stowage again", where, version, doc.FormatVersion())
	case err != nil:
		return fmt.Errorf("%s is damaged: %w", where, err)
	case version < 1:
		return fmt.Errorf("%s is damaged: it has no format version", where)
	}
	doc.header().stored = string(data)
	return nil
}

type labelsDocument struct {
	Versioned
	Labels backends.Labels `json:"labels"`
}

// FormatVersion keeps the first release from a raw block volume that is not Ready, which it would format.
func (d *labelsDocument) FormatVersion() int {
	if d.Labels.IsBlock() && d.Labels.Setup != backends.Ready {
		return 2
	}
	return 1
}

// EncodeLabels returns one line of text, for storage that keeps text with a volume.
func EncodeLabels(l backends.Labels) (string, error) {
	text, err := encodeDocument(&labelsDocument{Labels: l})
	return string(text), err
}

// DecodeLabels undoes EncodeLabels. Its errors say where the text is from.
func DecodeLabels(where, text string) (backends.Labels, error) {
	var document labelsDocument
	err := decodeDocument(where, []byte(text), &document)
	return document.Labels, err
}

// EditLabels applies a change to text from EncodeLabels, and keeps the labels
// that this version does not know. It calls store with the new text, if the labels differ.
func EditLabels(where, text string, change func(*backends.Labels) error, store func(text string) error) error {
	var document labelsDocument
	if err := decodeDocument(where, []byte(text), &document); err != nil {
		return err
	}
	before := document.Labels
	if err := change(&document.Labels); err != nil || document.Labels == before {
		return err
	}
	edited, err := encodeDocument(&document)
	if err != nil {
		return err
	}
	return store(string(edited))
}

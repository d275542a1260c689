package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const maxDocumentSize = 1 << 20

// Versioned must be embedded in every struct that is stored with WriteDocument.
type Versioned struct {
	Version int `json:"version"`

	// stored is the JSON that was read. A later write copies from it the fields that only a newer Stowage knows.
	stored string
}

func (v *Versioned) header() *Versioned { return v }

// FormatVersion returns the version in which a type of document is written, which is also the newest that can be read.
// To keep older releases from using one type of document, override this method on that type and add a migration. Other
// types are not affected.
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
	// Find the fields that this version knows by decoding the stored JSON and encoding it again.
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

// keepUnknown copies into a JSON object the fields, at any depth, that are in stored but not in known.
func keepUnknown(object, stored, known json.RawMessage) (json.RawMessage, error) {
	fields, knownFields := fieldsOf(object), fieldsOf(known)
	if fields == nil {
		return object, nil
	}
	for name, value := range fieldsOf(stored) {
		// Decoding ignores case, so a field that somebody has respelled is not unknown. If it were kept, its old value could win.
		for knownName := range knownFields {
			if strings.EqualFold(name, knownName) {
				name = knownName
			}
		}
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

// fieldsOf returns the fields of a JSON object, or nil for any other value.
func fieldsOf(value json.RawMessage) (fields map[string]json.RawMessage) {
	_ = json.Unmarshal(value, &fields)
	return fields
}

// ReadDocument fills doc from a file that WriteDocument wrote.
func ReadDocument(path string, doc Document) error {
	// O_NONBLOCK keeps the open from hanging if somebody has put a FIFO there.
	f, err := OpenNoFollow(path, os.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxDocumentSize))
	if err != nil {
		return err
	}
	if err := decodeDocument(path, data, doc); err != nil {
		return unreadableError{err}
	}
	return nil
}

type unreadableError struct{ error }

func (u unreadableError) Unwrap() error { return u.error }

// IsUnreadable reports whether err means that ReadDocument found a file damaged, or in a newer format.
func IsUnreadable(err error) bool { return errors.As(err, new(unreadableError)) }

func decodeDocument(where string, data []byte, doc Document) error {
	// Check the version before the error. A newer format may fail to decode, but its version is still filled in.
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

// FormatVersion is 2 for a raw block volume that is not yet Ready. That makes the first release refuse the volume,
// which it would otherwise format.
func (d *labelsDocument) FormatVersion() int {
	if d.Labels.IsBlock() && d.Labels.Setup != backends.Ready {
		return 2
	}
	return 1
}

// EncodeLabels returns labels as one line of JSON, for storage that can keep a string with a volume.
func EncodeLabels(l backends.Labels) (string, error) {
	text, err := encodeDocument(&labelsDocument{Labels: l})
	return string(text), err
}

// DecodeLabels undoes EncodeLabels. where names the origin of the text in errors.
func DecodeLabels(where, text string) (backends.Labels, error) {
	var document labelsDocument
	err := decodeDocument(where, []byte(text), &document)
	return document.Labels, err
}

// EditLabels applies change to labels that EncodeLabels produced, and preserves any that this version does not know. If
// the labels have changed, it calls store with the new text.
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

package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"stowage/backends"
)

// formatVersion is written into every document. Raise it only with a migration.
const formatVersion = 1

// Versioned is embedded by whatever is stored with WriteDocument.
type Versioned struct {
	Version int `json:"version"`
}

func (v *Versioned) header() *Versioned { return v }

// Document is a pointer to a struct that embeds Versioned.
type Document interface{ header() *Versioned }

// WriteDocument replaces path with doc as JSON, atomically.
func WriteDocument(path string, doc Document) error {
	data, err := encodeDocument(doc)
	if err != nil {
		return err
	}
	return ReplaceFile(path, append(data, '\n'), 0o600)
}

func encodeDocument(doc Document) ([]byte, error) {
	doc.header().Version = formatVersion
	return json.Marshal(doc)
}

// ReadDocument fills doc from a file that WriteDocument wrote.
func ReadDocument(path string, doc Document) error {
	f, err := OpenNoFollow(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(f)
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
	case version > formatVersion:
		return backends.ErrConflict.Errorf("%s has format version %d, and this Stowage reads up to %d; install the newer Stowage again", where, version, formatVersion)
	case err != nil:
		return fmt.Errorf("%s is damaged: %w", where, err)
	case version < 1:
		return fmt.Errorf("%s is damaged: it has no format version", where)
	}
	return nil
}

type labelsDocument struct {
	Versioned
	Labels backends.Labels `json:"labels"`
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

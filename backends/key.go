package backends

import (
	"crypto/sha256"
	"encoding/base32"
	"strings"
)

const (
	maxKeyLength = 63
	digestLength = 20 // 100 bits, since pod authors choose names and could search for a collision
)

// Key returns the name under which the storage keeps a pool's volume. It is the start of the volume's name, so that
// operators can recognise it, and a digest of the pool and the name, which makes it unique.
//
// A key is a DNS label that starts with a letter, which satisfies the strictest storage systems. Stored volumes are
// found by their keys, so this function must never change.
func Key(pool, name string) string {
	words := strings.FieldsFunc(lowerASCII(name), func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < '0' || r > '9')
	})
	stem := strings.Join(words, "-")
	if stem == "" || stem[0] < 'a' {
		stem = "v" + stem
	}
	stem = strings.TrimSuffix(stem[:min(len(stem), maxKeyLength-digestLength-1)], "-")

	sum := sha256.Sum256([]byte(pool + "\x00" + name))
	return stem + "-" + lowerASCII(base32.StdEncoding.EncodeToString(sum[:])[:digestLength])
}

// IsKey reports whether text has the form of a key.
func IsKey(text string) bool {
	dash := len(text) - digestLength - 1
	return dash > 0 && len(text) <= maxKeyLength && text[dash] == '-' &&
		strings.Trim(text, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

// lowerASCII lowers only ASCII letters. strings.ToLower and strings.EqualFold would make some other letters, such as
// the Kelvin sign, equal to ASCII ones.
func lowerASCII(s string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, s)
}

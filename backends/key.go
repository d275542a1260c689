package backends

import (
	"crypto/sha256"
	"encoding/base32"
	"strings"
)

const (
	maxKeyLength = 63
	digestLength = 20 // 100 bits, since pod authors choose names
)

// Key returns what storage calls a pool's volume: the start of its name, for
// operators, and a digest of pool and name, so that no two share one.
//
// A key is a DNS label that starts with a letter, which is the strictest rule
// that storage systems have. Stored volumes are found by it, so it never changes.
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

// lowerASCII differs from strings.ToLower and strings.EqualFold in that it
// never makes a letter outside ASCII equal to one inside.
func lowerASCII(s string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, s)
}

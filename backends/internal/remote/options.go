// Package remote is what backends share for calling a service over HTTP: TLS trust, retrying when throttled, polling,
// classifying errors, and a JSON client.
package remote

import (
	"errors"
	"net/url"
	"strings"

	"stowage/backends"
)

// CAFileOption is the pool setting that Transport reads.
var CAFileOption = backends.Option{
	Name: "caFile", Scope: backends.PoolScope, Help: "A file with the authority of the service's certificate, in place of the system's",
}

// ParseURL parses a setting that is a service's address. A bare host gets the scheme https.
func ParseURL(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	if u, err := url.Parse(text); err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || u.User != nil {
		return "", errors.New("it must be a host, or an https URL with no password in it")
	}
	return text, nil
}

// IsUUID reports whether text looks like a lower-case UUID.
func IsUUID(text string) bool {
	const length = 36
	return len(text) == length && strings.Trim(text, "0123456789abcdef-") == ""
}

// Package remote is what backends share in talking to a service over HTTP:
// trust, throttling, waiting, the kinds of errors, and a client for JSON.
package remote

import (
	"errors"
	"net/url"
	"strings"

	"stowage/backends"
)

// CAFileOption is the setting that Transport heeds.
var CAFileOption = backends.Option{
	Name: "caFile", Scope: backends.PoolScope, Help: "A file with the authority of the service's certificate, in place of the system's",
}

// ParseURL is the Parse of a setting that is a service's address.
func ParseURL(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	if u, err := url.Parse(text); err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || u.User != nil {
		return "", errors.New("it must be a host, or an https URL with no password in it")
	}
	return text, nil
}

// IsUUID reports whether text is one, in lower case.
func IsUUID(text string) bool {
	const length = 36
	return len(text) == length && strings.Trim(text, "0123456789abcdef-") == ""
}

package smb

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"stowage/backends"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:           name,
		Summary:        "A directory of an SMB share, with no size limit, on any number of nodes at once",
		Reach:          backends.ManyNodes,
		KeepsOwnership: true,
		NeedsNetwork:   true,
		Options: backends.Options{
			{Name: "server", Scope: backends.PoolScope, Locates: true, Required: true, Parse: parseServer, Help: "The server's name or address"},
			{Name: "share", Scope: backends.PoolScope, Locates: true, Parse: parseShare, Help: "The share to provision in. Without it the pool serves only existing storage"},
			{Name: "path", Scope: backends.PoolScope, Locates: true, Parse: parsePath, Help: "A directory of the share to provision in, which must exist. The default is the share's top"},
			{Name: "mountOptions", Scope: backends.PoolScope, List: true, Parse: parseMountOption, Help: "Options of the kernel's client, such as vers=3.1.1 or uid=1000"},
			{Name: "user", Scope: backends.PoolScope, Parse: parseAccountName, Help: `The user, also as DOMAIN\USER or USER@DOMAIN. With none, the pool is an anonymous guest`},
			{Name: "domain", Scope: backends.PoolScope, Parse: parseAccountName, Help: "The user's domain or workgroup"},
			{Name: "passwordFile", Scope: backends.PoolScope, Help: "A file with the user's password; a relative path is in the pool's credentials"},
			{Name: "credentialsFile", Scope: backends.PoolScope, Help: "A file with the lines username=, password= and domain=, as for mount.cifs. The three settings above override it"},
		},
		New: newBackend,
	}
}

// withSlashes lets a path be typed as Windows shows it.
func withSlashes(text string) string { return strings.ReplaceAll(text, `\`, "/") }

func parseServer(text string) (string, error) {
	server := strings.Trim(strings.TrimPrefix(withSlashes(text), "smb:"), "/")
	if address, err := netip.ParseAddr(strings.Trim(server, "[]")); err == nil && address.Zone() == "" {
		return address.String(), nil
	}
	switch {
	case strings.Contains(server, "/"):
		return "", fmt.Errorf("%s has more than the server; put the rest in the settings share and path", backends.Quote(text))
	case strings.Count(server, ":") == 1, strings.Contains(server, "]:"):
		return "", fmt.Errorf("%s has a port; give that as port=NUMBER in mountOptions", backends.Quote(text))
	}
	return backends.Word("-_.")(server)
}

func parseShare(text string) (string, error) {
	share, err := parsePath(text)
	if strings.Contains(share, "/") {
		return "", fmt.Errorf("%s is more than a share's name; the settings server and path take the rest", backends.Quote(text))
	}
	return share, err
}

// parsePath returns a relative path with forward slashes, which is empty for the top.
func parsePath(text string) (string, error) {
	elements := slices.DeleteFunc(strings.Split(withSlashes(text), "/"), func(e string) bool { return e == "" || e == "." })
	if slices.Contains(elements, "..") || !isPlainText(text) || strings.ContainsAny(text, `:*?"<>|`) {
		return "", fmt.Errorf(`%s must have no "..", no control character and none of :*?"<>|`, backends.Quote(text))
	}
	return strings.Join(elements, "/"), nil
}

// parseAccountName does not quote the text, since people append a password to a user's name.
func parseAccountName(text string) (string, error) {
	const maxLength = 255
	if len(text) > maxLength || !isPlainText(text) || strings.ContainsAny(text, `,"=%`) {
		return "", errors.New(`the name of a user or a domain must be up to 255 bytes of UTF-8, with no control character and none of ,"=%`)
	}
	return strings.TrimSpace(text), nil
}

func isPlainText(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, unicode.IsControl)
}

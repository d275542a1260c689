// Package cephconn is how the backends rbd and cephfs connect to a Ceph cluster:
// the settings that name its monitors and a user, and that user's key.
package cephconn

import (
	"encoding/base64"
	"regexp"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

// DefaultUser is that of Ceph's own tools, and of Kubernetes' in-tree plugins.
const DefaultUser = "admin"

// MonitorsOption returns the row of the setting monitors.
func MonitorsOption() backends.Option {
	return backends.Option{
		Name: "monitors", Scope: backends.PoolScope, Locates: true, Required: true, List: true, Parse: backends.Word("-.:[]"),
		Help: "The monitors, each HOST or HOST:PORT",
	}
}

// UserOption returns the row of the setting user. needs names the rights that the backend requires of it.
func UserOption(needs string) backends.Option {
	return backends.Option{Name: "user", Scope: backends.PoolScope, Default: DefaultUser, Parse: ParseUser, Help: "The Ceph user, who needs " + needs}
}

// KeyFileOption returns the row of the setting keyFile.
func KeyFileOption() backends.Option {
	return backends.Option{Name: "keyFile", Scope: backends.PoolScope, Help: "A file with the user's key or keyring; a relative path is in the pool's credentials"}
}

// ParseUser accepts a user's name with or without "client.", and returns it without.
func ParseUser(text string) (string, error) {
	return backends.Word("-_.")(strings.TrimPrefix(text, "client."))
}

// NewStates returns a pool's node state, whose credential is a Secret's "key" or the setting keyFile.
func NewStates(c backends.Config) nodestate.Store { return nodestate.New(c, "key", "keyFile") }

// ErrNoKey means that neither the pool nor the call has a key.
var ErrNoKey = backends.ErrDenied.Errorf("there is no Ceph key; set keyFile in the pool, or give the volume a secretRef with the key \"key\"")

// Login is all that a client needs in order to connect.
type Login struct {
	// Monitors are separated by commas.
	Monitors, User string

	// Key is in base64, and is a secret.
	Key []byte
}

// LoginFor returns the login for a volume. The credential may hold a bare key or a keyring.
func LoginFor(settings backends.Values, states nodestate.Store, volumeKey string) (Login, error) {
	user := settings["user"]
	key, err := states.Credential(volumeKey)
	if err != nil {
		return Login{}, err
	}
	if key == nil {
		return Login{}, ErrNoKey
	}
	inKeyring := regexp.MustCompile(`\[client\.` + regexp.QuoteMeta(user) + `\][^[]*?\bkey\s*=\s*(\S+)`)
	if match := inKeyring.FindSubmatch(key); match != nil {
		key = match[1]
	}
	// The key is checked here because Ceph's tools print a malformed one, or crash on it.
	const headerSize = 12
	decoded, err := base64.StdEncoding.DecodeString(string(key))
	if err != nil || len(decoded) <= headerSize {
		return Login{}, backends.ErrDenied.Errorf("the secret \"key\", or the pool's keyFile, holds no Ceph key for client.%[1]s; use the output of `ceph auth get-key client.%[1]s`", user)
	}
	// Encoding it again drops line breaks, which a Secret often has and the kernel refuses.
	return Login{Monitors: settings["monitors"], User: user, Key: base64.StdEncoding.AppendEncode(nil, decoded)}, nil
}

// Command returns a run of one of Ceph's tools. It reads no configuration
// from the node, and gets the key on standard input, where no other process sees it.
func (l Login) Command(tool string, args ...string) host.Command {
	connection := []string{"--conf=/dev/null", "--mon-host=" + l.Monitors, "--id=" + l.User, "--keyfile=/dev/stdin", "--keyring=/dev/null"}
	return host.Command{Name: tool, Args: slices.Concat(connection, args), Stdin: l.Key}
}

// IsDenied reports whether a tool failed because Ceph refused the key, or the user lacks a right.
func IsDenied(err error) bool {
	return Says(err, "Permission denied", "Operation not permitted", "permission denied", "handle_auth_bad_method")
}

// Says reports whether a tool's error has any of the phrases. The text must
// be matched because the tools have one exit status for many causes.
func Says(err error, phrases ...string) bool {
	return err != nil && slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(err.Error(), phrase) })
}

package servers

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/libopenstorage/openstorage/api"
	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const tokenSecret = "a-secret-of-the-tests"

// Openstorage is the open-source server of Portworx's API. It serves only the node that it runs on, at the default
// endpoint, and requires a token.
type Openstorage struct {
	Daemon           *harness.Daemon
	Token, TokenFile string

	dir   string
	enter []string
}

// NewOpenstorage starts a server. enter, if given, is the command prefix that runs it on a node.
func NewOpenstorage(t testing.TB, enter ...string) *Openstorage {
	t.Helper()
	o := &Openstorage{dir: sandbox.Dir(t), enter: enter, Token: Token(tokenSecret)}
	o.TokenFile = filepath.Join(o.dir, "token")
	require.NoError(t, os.WriteFile(o.TokenFile, []byte(o.Token+"\n"), 0o600))
	o.Daemon = &harness.Daemon{
		Argv: slices.Concat(enter, []string{harness.Program("osdserver"), "-dir", o.dir, "-secret", tokenSecret}),
		Log:  harness.LogFile("osdserver"), Wrapped: len(enter) > 0,
	}
	o.Start(t)
	return o
}

var openstorage once[Openstorage]

// GetOpenstorage returns the sandbox's own server, which the first call starts.
func GetOpenstorage(t testing.TB) *Openstorage {
	t.Helper()
	return openstorage.get(t, func(t testing.TB) *Openstorage { return NewOpenstorage(t) })
}

// Start starts the server, or starts it again.
func (o *Openstorage) Start(t testing.TB) {
	t.Helper()
	o.Daemon.Start(t)
	harness.Await(t, func() error { _, err := o.try("/v1/osd-volumes"); return err })
}

func (o *Openstorage) try(path string, flags ...string) (string, error) {
	argv := slices.Concat(o.enter, []string{"busybox", "wget", "-qO-", "-Y", "off", "--header=Authorization: bearer " + o.Token}, flags, []string{"http://127.0.0.1:9001" + path})
	return harness.Try(exec.Command(argv[0], argv[1:]...))
}

// Volumes returns the server's own description of its volumes, as JSON.
func (o *Openstorage) Volumes(t testing.TB) string {
	t.Helper()
	answer, err := o.try("/v1/osd-volumes")
	require.NoError(t, err)
	return answer
}

// Volume returns the server's own description of one volume.
func (o *Openstorage) Volume(t testing.TB, name string) *api.Volume {
	t.Helper()
	answer, err := o.try("/v1/osd-volumes/" + name)
	require.NoError(t, err)
	var found []*api.Volume
	require.NoError(t, json.Unmarshal([]byte(answer), &found))
	require.Len(t, found, 1)
	return found[0]
}

// AddSecret gives the server a Secret with the token, and returns its file.
func (o *Openstorage) AddSecret(t testing.TB, name string) string {
	t.Helper()
	file := filepath.Join(o.dir, "secret-"+name)
	require.NoError(t, os.WriteFile(file, []byte(o.Token), 0o600))
	return file
}

// Create creates an ext4 volume of 1 GiB without going through Stowage.
func (o *Openstorage) Create(t testing.TB, name string) {
	t.Helper()
	answer, err := o.try("/v1/osd-volumes", `--post-data={"locator": {"name": "`+name+`"}, "spec": {"size": 1073741824, "format": 2, "ha_level": 1}}`)
	require.NoError(t, err)
	require.Contains(t, answer, `"id"`)
}

// DieAfter makes the server exit after its next change of this kind, without answering.
func (o *Openstorage) DieAfter(t testing.TB, change string) {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(o.dir, "die-after-"+change), nil, 0o600))
}

// Token returns an administrator's JWT, signed with a secret.
func Token(secret string) string {
	encode := base64.RawURLEncoding.EncodeToString
	now := time.Now().Unix()
	claims := fmt.Appendf(nil, `{"iss": "test", "sub": "stowage", "name": "stowage", "email": "stowage@example.com", "roles": ["system.admin"], "groups": ["*"], "iat": %d, "exp": %d}`, now-60, now+86400)
	text := encode([]byte(`{"alg": "HS256", "typ": "JWT"}`)) + "." + encode(claims)
	signature := hmac.New(sha256.New, []byte(secret))
	signature.Write([]byte(text))
	return text + "." + encode(signature.Sum(nil))
}

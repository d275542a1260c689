package main

import (
	"os"
	"path/filepath"
	"strings"

	authsecrets "github.com/libopenstorage/openstorage/pkg/auth/secrets"
	"github.com/libopenstorage/secrets"
)

// tokenFiles is where the server finds the token of a request that has none, by the
// name in a volume's labels: see parseSecret in api/server/middleware_auth.go.
type tokenFiles struct {
	secrets.Secrets
	dir string
}

func (tokenFiles) String() string { return "files" }

func (f tokenFiles) GetSecret(name string, _ map[string]string) (map[string]interface{}, error) {
	token, err := os.ReadFile(filepath.Join(f.dir, "secret-"+filepath.Base(name)))
	return map[string]interface{}{authsecrets.SecretNameKey: strings.TrimSpace(string(token))}, err
}

package flex

import (
	"bytes"
	"encoding/base64"
	"slices"
	"strings"

	"stowage/backends"
)

// minRedacted is the length of the shortest secret that is redacted from messages. Redacting a shorter one would garble
// ordinary words, and the gaps would reveal it.
const minRedacted = 4

// parseSecrets decodes the Secret that came with a call. One final newline is
// dropped, since `echo` and editors add it and no credential ends in one.
func parseSecrets(object map[string]string) (backends.Secrets, error) {
	secrets := backends.Secrets{}
	for name, encoded := range withPrefix(object, secretPrefix) {
		value, err := base64.StdEncoding.DecodeString(encoded)
		if err != nil {
			return nil, backends.ErrInvalid.Errorf("the secret %s is not base64; encode it as the kubelet does", backends.Quote(name))
		}
		secrets[name] = bytes.TrimSuffix(value, []byte("\n"))
	}
	return secrets, nil
}

// redactor removes a call's secrets from its reply and its log. No error should contain a secret, so this is a second
// line of defence.
type redactor struct {
	// present is true if the call carries secrets, however malformed it is.
	present bool
	texts   []string
}

func newRedactor(args []string) (r redactor) {
	for _, arg := range args {
		r.present = r.present || strings.Contains(arg, secretPrefix)
		object, _ := decodeObject(arg)
		for _, encoded := range withPrefix(object, secretPrefix) {
			plain, _ := base64.StdEncoding.DecodeString(encoded)
			r.present = true
			r.texts = append(r.texts, encoded, strings.TrimSpace(string(plain)))
		}
	}
	// Redact the longest first, since one secret may contain another.
	slices.SortFunc(r.texts, func(a, b string) int { return len(b) - len(a) })
	return r
}

func (r redactor) redact(text string) string {
	for _, secret := range r.texts {
		if len(secret) >= minRedacted {
			text = strings.ReplaceAll(text, secret, "[secret]")
		}
	}
	return text
}

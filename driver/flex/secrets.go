package flex

import (
	"bytes"
	"encoding/base64"
	"slices"
	"strings"

	"stowage/backends"
)

// minRedacted is the shortest secret that is blanked out of messages. Blanking
// a shorter one would garble them, and give it away by its gaps.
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

// guard keeps a call's secrets out of what it says. No error should hold one;
// this is for the error that does.
type guard struct {
	// present is true if the call carries secrets, however malformed it is.
	present bool
	texts   []string
}

func guardFor(args []string) (g guard) {
	for _, arg := range args {
		g.present = g.present || strings.Contains(arg, secretPrefix)
		object, _ := decodeObject(arg)
		for _, encoded := range withPrefix(object, secretPrefix) {
			plain, _ := base64.StdEncoding.DecodeString(encoded)
			g.present = true
			g.texts = append(g.texts, encoded, strings.TrimSpace(string(plain)))
		}
	}
	// One secret may be part of another.
	slices.SortFunc(g.texts, func(a, b string) int { return len(b) - len(a) })
	return g
}

func (g guard) redact(text string) string {
	for _, secret := range g.texts {
		if len(secret) >= minRedacted {
			text = strings.ReplaceAll(text, secret, "[secret]")
		}
	}
	return text
}

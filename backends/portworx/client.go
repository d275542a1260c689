//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

// With any other user agent, a resize resets the rest of a volume's spec.
const userAgent = "pxd-sched/v1"

// connect returns a client that has the token of the volume with this key.
func (b backend) connect(key string) (remote.Client, error) {
	token, err := b.states.Credential(key)
	if err != nil {
		return remote.Client{}, err
	}
	transport, err := remote.DirectTransport(b.states)
	return remote.Client{
		Service: "the Portworx server", URL: b.Settings["endpoint"], Transport: transport,
		Authorization: authorization(string(token)), Secrets: []string{string(token)},
	}, err
}

// authorization sends a JWT as a bearer token, and anything else as Basic credentials, as openstorage's client does.
func authorization(token string) string {
	if token == "" {
		return ""
	}
	parts := strings.Split(token, ".")
	if header, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(parts[0], "=")); len(parts) == 3 && err == nil && json.Valid(header) {
		return "bearer " + token
	}
	return "Basic " + token
}

// send makes one request, and decodes its answer. reported is the part of that answer in which the server reports a failure.
func (b backend) send(ctx context.Context, key, method, path string, request, answer any, reported *outcome) error {
	client, err := b.connect(key)
	if err != nil {
		return err
	}
	var body json.RawMessage
	response, err := client.Do(ctx, remote.Request{Method: method, Path: path, Header: http.Header{"User-Agent": {userAgent}}, Body: request, Result: &body})
	switch {
	case response.Status >= http.StatusMultipleChoices:
		return b.explain(cmp.Or(string(response.ErrorBody), fmt.Sprint("HTTP error ", response.Status)))
	case err != nil && strings.Contains(err.Error(), "invalid header field"): // the token has a character that HTTP forbids
		return b.explain(client.Redact(err.Error()))
	case err != nil && string(body) != "null": // which is how the server writes some empty lists
		return err
	case json.Unmarshal(body, answer) != nil:
		return client.MalformedResponse()
	case reported.Error != "":
		return b.explain(client.Redact(reported.Error))
	}
	return nil
}

// explain gives a failure its kind by its text, because the server's HTTP statuses do not tell the kinds apart.
func (b backend) explain(text string) error {
	text = strings.Join(strings.Fields(text), " ")
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(strings.ToLower(text), phrase) })
	}
	endpoint := b.Settings["endpoint"]
	switch {
	case says("unauthenticated", "permissiondenied", "access denied", "unauthorized", "invalid header field", "failed to get token", "http error 40"):
		return backends.ErrDenied.Errorf("the server at %s refuses us; check the pool's tokenFile, or the secret \"auth-token\": %s", endpoint, text)
	case says("code = unavailable", "http error 50"):
		return backends.ErrUnavailable.Errorf("the server at %s does not answer; try again when it is up: %s", endpoint, text)
	case says("volume is attached on another node", "still attached"):
		return backends.ErrInUse.Errorf("another node has the volume; stop its pod there: %s", text)
	case says("code = resourceexhausted", "no space"):
		return backends.ErrNoSpace.Errorf("the storage is full: %s", text)
	}
	return errors.New("the server says: " + text)
}

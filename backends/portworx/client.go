//go:build !lite

package portworx

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/libopenstorage/openstorage/api"
	osdclient "github.com/libopenstorage/openstorage/api/client"
	volumeclient "github.com/libopenstorage/openstorage/api/client/volume"
	"github.com/libopenstorage/openstorage/volume"

	"stowage/backends"
)

const (
	driverName = "pxd"
	apiVersion = "v1"

	// With any other user agent, a resize resets the rest of a volume's spec.
	userAgent = "pxd-sched"
)

func (b backend) connect(token string) (*osdclient.Client, error) {
	client, err := volumeclient.NewAuthDriverClient(b.Settings["endpoint"], driverName, apiVersion, token, "", userAgent)
	if err != nil {
		return nil, err
	}
	authority, err := b.states.ReadSetting("caFile")
	if authority != nil {
		roots := x509.NewCertPool()
		if !roots.AppendCertsFromPEM(authority) {
			return nil, backends.ErrInvalid.Errorf("the pool's caFile holds no certificate in PEM form")
		}
		client.SetTLS(&tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12})
	}
	return client, err
}

// request makes one request for a volume.
func request[Result any](ctx context.Context, b backend, key string, send func(volume.VolumeDriver) (Result, error)) (Result, error) {
	return rawRequest(ctx, b, key, func(c *osdclient.Client) (Result, error) { return send(volumeclient.VolumeDriver(c)) })
}

// rawRequest leaves the client behind at the deadline, since that ignores contexts.
func rawRequest[Result any](ctx context.Context, b backend, key string, send func(*osdclient.Client) (Result, error)) (none Result, _ error) {
	token, err := b.states.Credential(key)
	if err != nil {
		return none, err
	}
	client, err := b.connect(string(token))
	if err != nil {
		return none, err
	}
	var result Result
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = send(client)
		done <- err
	}()
	select {
	case err := <-done:
		return result, b.explain(err, string(token))
	case <-ctx.Done():
		return none, fmt.Errorf("the server at %s did not answer: %w", b.Settings["endpoint"], ctx.Err())
	}
}

func (b backend) do(ctx context.Context, key string, send func(volume.VolumeDriver) error) error {
	_, err := request(ctx, b, key, func(d volume.VolumeDriver) (struct{}, error) { return struct{}{}, send(d) })
	return err
}

// inspect takes a name or an id. Only an empty answer means that there is no such volume.
func (b backend) inspect(ctx context.Context, key, name string) (*api.Volume, error) {
	found, err := request(ctx, b, key, func(d volume.VolumeDriver) ([]*api.Volume, error) { return d.Inspect([]string{name}) })
	// To a request with no token, that list is also empty if the server cannot read the Secret
	// that the volume names. The volume's own URL then tells the two apart.
	if token, _ := b.states.Credential(key); err == nil && len(found) == 0 && len(token) == 0 {
		found, err = rawRequest(ctx, b, key, func(c *osdclient.Client) (found []*api.Volume, err error) {
			err = c.Get().Resource("/" + api.OsdVolumePath).Instance(name).Do().Unmarshal(&found)
			return found, err
		})
	}
	if err != nil {
		return nil, err
	}
	if len(found) == 0 {
		return nil, backends.ErrNotFound.Errorf("the server at %s has no volume %s", b.Settings["endpoint"], name)
	}
	return found[0], nil
}

// explain goes by the text, which is all that the client keeps of the server's errors.
func (b backend) explain(err error, token string) error {
	if err == nil {
		return nil
	}
	text := strings.Join(strings.Fields(err.Error()), " ")
	if token != "" {
		text = strings.ReplaceAll(text, token, "[secret]")
	}
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(strings.ToLower(text), phrase) })
	}
	endpoint := b.Settings["endpoint"]
	switch {
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return backends.ErrDenied.Errorf("the server at %s is not trusted; set the pool's caFile: %s", endpoint, text)
	case says("unauthenticated", "permissiondenied", "access denied", "unauthorized", "invalid header field", "failed to get token", "http error 40"):
		return backends.ErrDenied.Errorf("the server at %s refuses us; check the pool's tokenFile, or the secret \"auth-token\": %s", endpoint, text)
	case errors.As(err, new(*url.Error)), says("code = unavailable", "http error 50"):
		return backends.ErrUnavailable.Errorf("the server at %s does not answer; try again when it is up: %s", endpoint, text)
	case says(strings.ToLower(volume.ErrVolAttachedOnRemoteNode.Error()), "still attached"):
		return backends.ErrInUse.Errorf("another node has the volume; stop its pod there: %s", text)
	case says("code = resourceexhausted", "no space"):
		return backends.ErrNoSpace.Errorf("the storage is full: %s", text)
	}
	return errors.New("the server says: " + text)
}

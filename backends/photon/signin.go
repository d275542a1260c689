//go:build !lite

package photon

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"golang.org/x/oauth2"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

// hasV1Prefix reports whether the endpoint ends in /v1, as it does for a server from March 2017 or later.
func hasV1Prefix(endpoint string) bool {
	return strings.HasSuffix(strings.TrimSuffix(endpoint, "/"), "/v1")
}

// accessToken returns the token for API requests, or "" if authentication is off.
func accessToken(ctx context.Context, c clouddisk.Config, transport http.RoundTripper) (string, error) {
	switch user, password, authority := c.Settings["user"], c.Settings["passwordFile"], c.Settings["authority"]; {
	case user+password+authority == "":
		token, err := c.ReadSetting("tokenFile")
		return strings.TrimSpace(string(token)), err
	case user == "" || password == "" || authority == "" || c.Settings["tokenFile"] != "":
		return "", backends.ErrInvalid.Errorf("to sign in, the pool needs all of user, passwordFile and authority, and no tokenFile; correct pool.yaml")
	}
	return signIn(ctx, c, transport)
}

// signIn gets a token from Lightwave. It does so on every call, since no process lives long enough to cache one.
func signIn(ctx context.Context, c clouddisk.Config, transport http.RoundTripper) (string, error) {
	content, err := c.ReadSetting("passwordFile")
	if err != nil {
		return "", err
	}
	// The resource server was renamed in the same month in which the API gained its /v1 prefix.
	resourceServer := "rs_esxcloud"
	if hasV1Prefix(c.Settings["endpoint"]) {
		resourceServer = "rs_photon_platform"
	}
	lightwave := oauth2.Config{
		Endpoint: oauth2.Endpoint{TokenURL: strings.TrimSuffix(c.Settings["authority"], "/") + "/openidconnect/token", AuthStyle: oauth2.AuthStyleInParams},
		Scopes:   []string{"openid", resourceServer, "at_groups"},
	}
	// Follow no redirect, which could send the password to another host.
	client := &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	token, err := lightwave.PasswordCredentialsToken(context.WithValue(ctx, oauth2.HTTPClient, client), c.Settings["user"], strings.TrimSpace(string(content)))
	// Leave the response's body out of errors, since it may echo the request.
	switch refusal, answered := errors.AsType[*oauth2.RetrieveError](err); {
	case err == nil:
		return token.AccessToken, nil
	case !answered:
		return "", remote.Classify("Lightwave", 0, err)
	case refusal.ErrorCode != "" && refusal.Response.StatusCode < http.StatusInternalServerError:
		return "", backends.ErrDenied.Errorf("Lightwave refuses to sign us in (%s); check the pool's user and passwordFile", backends.Quote(refusal.ErrorCode))
	default:
		return "", backends.ErrUnavailable.Errorf("Lightwave answers %s; check the pool's authority, and try again", refusal.Response.Status)
	}
}

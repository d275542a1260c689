//go:build !lite

package remote

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
)

// RootCAs returns the certificates in the pool's caFile, or nil if it has none.
func RootCAs(pool nodestate.Store) (*x509.CertPool, error) {
	text, err := pool.ReadSetting(CAFileOption.Name)
	if text == nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(text) {
		return nil, backends.ErrInvalid.Errorf("the pool's caFile holds no certificate in PEM form")
	}
	return roots, nil
}

// Transport returns a transport that trusts the pool's caFile. If the pool has none it uses fallback, the vendor's TLS
// configuration, which may be nil.
func Transport(pool nodestate.Store, fallback *tls.Config) (http.RoundTripper, error) {
	roots, err := RootCAs(pool)
	if roots == nil {
		return TransportWith(fallback), err
	}
	return TransportWith(&tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}), nil
}

// TransportWith returns a transport with the given TLS configuration, which waits and retries when it is throttled.
func TransportWith(config *tls.Config) http.RoundTripper {
	return retryTransport{&http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: config, DisableKeepAlives: true}, isThrottled}
}

func isThrottled(response *http.Response) bool {
	_, told := retryAfter(response)
	return response.StatusCode == http.StatusTooManyRequests || told && response.StatusCode == http.StatusServiceUnavailable
}

// RetryWhen wraps a transport so that it also retries when throttles recognises a service's own form of rate limiting.
func RetryWhen(next http.RoundTripper, throttles func(status int, body []byte) bool) http.RoundTripper {
	return retryTransport{next, func(response *http.Response) bool {
		if response.StatusCode < http.StatusBadRequest {
			return false
		}
		const maxErrorBody = 1 << 20
		body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBody)) // a truncated body still comes with its error status
		response.Body.Close()
		response.Body = io.NopCloser(bytes.NewReader(body))
		return throttles(response.StatusCode, body)
	}}
}

// retryTransport retries a request that the service rejected as throttled. It never retries one whose response was
// lost, because that may have been carried out.
type retryTransport struct {
	next        http.RoundTripper
	isThrottled func(*http.Response) bool
}

func (p retryTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	var body []byte
	if request.Body != nil {
		defer request.Body.Close()
		var err error
		if body, err = io.ReadAll(request.Body); err != nil {
			return nil, err
		}
	}
	const longestPause = 8 * time.Second // short enough to catch a quota that is refilled each minute
	for pause := time.Second; ; pause = min(2*pause, longestPause) {
		attempt := request.Clone(request.Context())
		if attempt.Body, attempt.ContentLength = nil, int64(len(body)); len(body) > 0 {
			attempt.Body = io.NopCloser(bytes.NewReader(body))
		}
		response, err := p.next.RoundTrip(attempt)
		if err != nil {
			return nil, err
		}
		wait, told := retryAfter(response)
		if !told {
			wait = pause
		}
		if deadline, limited := request.Context().Deadline(); !p.isThrottled(response) || limited && time.Until(deadline) < wait {
			return response, nil
		}
		response.Body.Close()
		if err := sleep(request.Context(), wait); err != nil {
			return nil, err
		}
	}
}

func retryAfter(response *http.Response) (wait time.Duration, told bool) {
	text := response.Header.Get("Retry-After")
	if seconds, err := strconv.Atoi(text); err == nil {
		return time.Duration(seconds) * time.Second, true
	}
	date, err := http.ParseTime(text)
	return time.Until(date), err == nil
}

// refusesOurCertificate reports whether the server rejected the client certificate. It matches the text of the TLS
// alert, which has no exported type.
func refusesOurCertificate(err error) bool {
	alert, ok := errors.AsType[*net.OpError](err)
	return ok && alert.Op == "remote error" && strings.Contains(alert.Err.Error(), "certificate")
}

// Classify wraps a service's error in the backends error that fits its HTTP status. status is zero if there was no
// response. A 404 does not become ErrNotFound, because only the caller knows what was missing.
func Classify(service string, status int, err error) error {
	text := strings.Join(strings.Fields(err.Error()), " ")
	text = text[:min(len(text), 600)]
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled), errors.As(err, new(backends.Failure)):
		return err
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return backends.ErrDenied.Errorf("%s is not trusted; set the pool's caFile: %s", service, text)
	case status == http.StatusUnauthorized, status == http.StatusForbidden, refusesOurCertificate(err):
		return backends.ErrDenied.Errorf("%s refuses us; check the pool's credentials and their rights: %s", service, text)
	case status == http.StatusTooManyRequests:
		return backends.ErrUnavailable.Errorf("%s is throttling our requests; try again, or have its rate limit raised: %s", service, text)
	case status == http.StatusBadRequest:
		return backends.ErrInvalid.Errorf("%s refuses the request; check the class's parameters: %s", service, text)
	}
	return backends.ErrUnavailable.Errorf("%s failed; try again: %s", service, text)
}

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

// Authority returns the pool's caFile, or nil if it has none.
func Authority(pool nodestate.Store) (*x509.CertPool, error) {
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

// Transport is TransportWith the pool's caFile, or else with vendors, which may be nil.
func Transport(pool nodestate.Store, vendors *tls.Config) (http.RoundTripper, error) {
	roots, err := Authority(pool)
	if roots == nil {
		return TransportWith(vendors), err
	}
	return TransportWith(&tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}), nil
}

// TransportWith returns one that waits when it is throttled.
func TransportWith(config *tls.Config) http.RoundTripper {
	return patient{&http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: config, DisableKeepAlives: true}, isThrottled}
}

func isThrottled(response *http.Response) bool {
	_, told := retryAfter(response)
	return response.StatusCode == http.StatusTooManyRequests || told && response.StatusCode == http.StatusServiceUnavailable
}

// WaitWhen returns a transport that also waits when the service throttles in a way of its own.
func WaitWhen(next http.RoundTripper, throttles func(status int, body []byte) bool) http.RoundTripper {
	return patient{next, func(response *http.Response) bool {
		if response.StatusCode < http.StatusBadRequest {
			return false
		}
		const maxComplaint = 1 << 20
		body, _ := io.ReadAll(io.LimitReader(response.Body, maxComplaint)) // a part of it, with the status, is still an error
		response.Body.Close()
		response.Body = io.NopCloser(bytes.NewReader(body))
		return throttles(response.StatusCode, body)
	}}
}

// patient repeats only a request that was turned away unread. One whose answer
// was lost may have been carried out.
type patient struct {
	next        http.RoundTripper
	isThrottled func(*http.Response) bool
}

func (p patient) RoundTrip(request *http.Request) (*http.Response, error) {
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

// refusesOurCertificate looks for the peer's TLS alert, which has no exported type.
func refusesOurCertificate(err error) bool {
	alert, ok := errors.AsType[*net.OpError](err)
	return ok && alert.Op == "remote error" && strings.Contains(alert.Err.Error(), "certificate")
}

// Explain gives an error of the service its kind, by its HTTP status, which is
// zero if there was no answer. A 404 gets none: only the caller knows what was missing.
func Explain(service string, status int, err error) error {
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

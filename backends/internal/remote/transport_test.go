//go:build !lite

package remote

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
)

// quota refuses every request until it is refilled.
type quota struct{ refilled time.Time }

func (q quota) RoundTrip(*http.Request) (*http.Response, error) {
	if time.Now().Before(q.refilled) {
		return &http.Response{StatusCode: http.StatusForbidden, Body: io.NopCloser(strings.NewReader("slow down"))}, nil
	}
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

func TestAServicesOwnWayOfThrottlingIsWaitedOutUntilTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ask := func(timeout time.Duration) (Response, error) {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			transport := RetryWhen(quota{time.Now().Add(time.Minute)}, func(_ int, body []byte) bool { return string(body) == "slow down" })
			return Client{URL: "https://service.example", Transport: transport}.Do(ctx, Request{Method: http.MethodGet})
		}
		_, err := ask(70 * time.Second)
		require.NoError(t, err)
		answer, _ := ask(30 * time.Second)
		require.Equal(t, "slow down", string(answer.ErrorBody), "the caller gets the last refusal, and not a bare deadline")
	})
	err := Classify("The service", http.StatusTooManyRequests, errors.New("slow down"))
	require.ErrorIs(t, err, backends.ErrUnavailable)
	require.ErrorContains(t, err, "throttling")
}

//go:build !lite

package remote

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

const maxResponse = 256 << 20

// Client is a JSON-over-HTTP client for a service that has no SDK.
type Client struct {
	// Service is the service's name in error messages. URL is the base URL, to which each request's Path is appended.
	Service, URL string

	Transport http.RoundTripper

	// Authorization is the value of the Authorization header, or empty to send none.
	Authorization string

	// Secrets are redacted from the service's error responses.
	Secrets []string
}

// Request is one HTTP request. Body, unless nil, is sent as JSON. The response is decoded into Result, unless that is
// nil.
type Request struct {
	Method, Path string
	Header       http.Header
	Body, Result any
}

// Response is the service's response. Its Status is zero if none arrived.
type Response struct {
	Status int
	Header http.Header

	// ErrorBody is the redacted body of an unsuccessful response.
	ErrorBody []byte
}

// Do sends a request. Any failure goes through Classify, so the error is never ErrNotFound. Do does not follow
// redirects, which could turn a write into a read or send the credentials to another host.
func (c Client) Do(ctx context.Context, r Request) (Response, error) {
	request, err := c.prepare(ctx, r)
	if err != nil {
		return Response{}, err
	}
	response, err := c.Transport.RoundTrip(request)
	if err != nil {
		return Response{}, c.transportError(ctx, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxResponse))
	if err != nil {
		return Response{}, c.transportError(ctx, err)
	}
	answer := Response{Status: response.StatusCode, Header: response.Header}
	if answer.Status >= http.StatusMultipleChoices {
		answer.ErrorBody = []byte(c.Redact(string(body)))
		return answer, Classify(c.Service, answer.Status, fmt.Errorf("%s %s", response.Status, answer.ErrorBody))
	}
	if r.Result != nil && (json.Unmarshal(body, r.Result) != nil || string(bytes.TrimSpace(body)) == "null") {
		return answer, c.MalformedResponse()
	}
	return answer, nil
}

func (c Client) prepare(ctx context.Context, r Request) (*http.Request, error) {
	var body bytes.Buffer
	if r.Body != nil {
		if err := json.NewEncoder(&body).Encode(r.Body); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, r.Method, strings.TrimSuffix(c.URL, "/")+r.Path, &body)
	if err != nil {
		return nil, err
	}
	if r.Header != nil {
		request.Header = r.Header.Clone()
	}
	request.Header.Set("Content-Type", "application/json")
	if c.Authorization != "" {
		request.Header.Set("Authorization", c.Authorization)
	}
	return request, nil
}

func (c Client) transportError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s at %s did not answer: %w", c.Service, c.URL, ctx.Err())
	}
	return Classify(c.Service, 0, err)
}

// MalformedResponse returns the error for a response that lacks what the API promises. Such a response must never be
// taken for an empty list.
func (c Client) MalformedResponse() error {
	return Classify(c.Service, 0, errors.New("the answer from "+c.URL+" is not one of its API; check that address"))
}

// Redact replaces the client's secrets in text, so that it can go into a message.
func (c Client) Redact(text string) string {
	for _, secret := range c.Secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "[secret]")
		}
	}
	return text
}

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

const maxAnswer = 256 << 20

// Client speaks JSON to a service that has no SDK.
type Client struct {
	// Service is its name in messages, and URL is what every path follows.
	Service, URL string

	Transport http.RoundTripper

	// Authorization is that header, if the service wants one.
	Authorization string

	// Secrets are struck from whatever the service says.
	Secrets []string
}

// Request is one exchange. Body, unless nil, is sent as JSON, and the answer is decoded into Result.
type Request struct {
	Method, Path string
	Header       http.Header
	Body, Result any
}

// Answer is what came back. Its Status is zero if nothing did.
type Answer struct {
	Status int
	Header http.Header

	// Complaint is the body of an answer that is not a success.
	Complaint []byte
}

// Do returns the error of Explain unless the service answers with success, so
// never ErrNotFound. It follows no redirection, which could turn a change into a
// read or take the credentials elsewhere.
func (c Client) Do(ctx context.Context, r Request) (Answer, error) {
	request, err := c.prepare(ctx, r)
	if err != nil {
		return Answer{}, err
	}
	response, err := c.Transport.RoundTrip(request)
	if err != nil {
		return Answer{}, c.silence(ctx, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err != nil {
		return Answer{}, c.silence(ctx, err)
	}
	answer := Answer{Status: response.StatusCode, Header: response.Header}
	if answer.Status >= http.StatusMultipleChoices {
		answer.Complaint = []byte(c.Redact(string(body)))
		return answer, Explain(c.Service, answer.Status, fmt.Errorf("%s %s", response.Status, answer.Complaint))
	}
	if r.Result != nil && (json.Unmarshal(body, r.Result) != nil || string(bytes.TrimSpace(body)) == "null") {
		return answer, c.Unintelligible()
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

func (c Client) silence(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("%s at %s did not answer: %w", c.Service, c.URL, ctx.Err())
	}
	return Explain(c.Service, 0, err)
}

// Unintelligible is the error for an answer that lacks what the API promises.
// It must never pass for an empty list.
func (c Client) Unintelligible() error {
	return Explain(c.Service, 0, errors.New("the answer from "+c.URL+" is not one of its API; check that address"))
}

// Redact makes the service's words fit for a message.
func (c Client) Redact(text string) string {
	for _, secret := range c.Secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "[secret]")
		}
	}
	return text
}

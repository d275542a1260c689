//go:build !lite

package photon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

const serviceName = "Photon Controller"

// errGone means that Photon Controller's own error code says that the disk or machine does not exist. A plain 404 is
// not enough: it could come from a proxy, or be about the project.
var errGone = errors.New("no such disk or machine")

// cloud implements clouddisk.Cloud, and none of its optional interfaces: Photon cannot modify a disk.
type cloud struct {
	client   remote.Client
	settings backends.Values
}

func connect(ctx context.Context, c clouddisk.Config) (clouddisk.Cloud, error) {
	transport, err := remote.Transport(c.Store, nil)
	if err != nil {
		return nil, err
	}
	token, err := accessToken(ctx, c, transport)
	client := remote.Client{Service: serviceName, URL: c.Settings["endpoint"], Transport: transport, Secrets: []string{token}}
	if token != "" {
		client.Authorization = "Bearer " + token
	}
	return cloud{client, c.Settings}, err
}

func (cloud) Close(context.Context) {}

// apiError is the error body of a request, or of one step of a task.
type apiError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// classify maps the error codes that it knows to backends errors, and returns otherwise for the rest.
func (e apiError) classify(otherwise error) error {
	switch e.Code {
	case "DiskNotFound", "VmNotFound":
		return backends.ErrUnavailable.Errorf("%s has %w: %s", serviceName, errGone, e.Message)
	case "ConcurrentTask", "StateError":
		return fmt.Errorf("%w: %s", clouddisk.ErrRaced, e.Message)
	case "QuotaError", "NotEnoughDatastoreCapacity":
		return backends.ErrNoSpace.Errorf("%s has no room for the disk: %s", serviceName, e.Message)
	case "FlavorNotFound", "InvalidFlavor":
		return backends.ErrInvalid.Errorf("%s refuses the flavor; check the class's parameters: %s", serviceName, e.Message)
	case "MalformedAuthToken":
		return remote.Classify(serviceName, http.StatusUnauthorized, errors.New(e.Message))
	case "SystemPaused":
		return remote.Classify(serviceName, http.StatusServiceUnavailable, errors.New(e.Message))
	}
	return otherwise
}

func (c cloud) do(ctx context.Context, r remote.Request) error {
	response, err := c.client.Do(ctx, r)
	var body apiError
	_ = json.Unmarshal(response.ErrorBody, &body) // without a code, the HTTP status decides
	if response.Status == http.StatusNotFound && (body.Code == "" || body.Code == "NotFound") {
		remedy := "if it is from March 2017 or later, add /v1 to the pool's endpoint"
		if hasV1Prefix(c.client.URL) {
			remedy = "if it is from before March 2017, take /v1 off the pool's endpoint"
		}
		return backends.ErrUnavailable.Errorf("%s at %s does not know the path %s; %s", serviceName, c.client.URL, r.Path, remedy)
	}
	return body.classify(err)
}

func get[Result any](ctx context.Context, c cloud, path string) (result Result, err error) {
	err = c.do(ctx, remote.Request{Method: http.MethodGet, Path: path, Result: &result})
	return result, err
}

// list reads every page of a list. It takes only the query from each next-page link, so that requests never leave the
// configured endpoint.
func list[Item any](ctx context.Context, c cloud, path string, filter url.Values) (all []Item, _ error) {
	type page struct {
		Items []Item `json:"items"`
		Next  string `json:"nextPageLink"`
	}
	for query, more := filter.Encode(), true; more; {
		p, err := get[page](ctx, c, path+"?"+query)
		if err != nil {
			return nil, err
		}
		all = append(all, p.Items...)
		if _, query, more = strings.Cut(p.Next, "?"); p.Items == nil || p.Next != "" && !more {
			return nil, c.client.MalformedResponse()
		}
	}
	return all, nil
}

type task struct {
	ID         string `json:"id"`
	Operation  string `json:"operation"`
	State      string `json:"state"`
	QueuedTime int64  `json:"queuedTime"`
	Entity     struct {
		ID string `json:"id"`
	} `json:"entity"`
	Steps []struct {
		Errors []apiError `json:"errors"`
	} `json:"steps"`
}

// run sends a request that changes something, waits for the resulting task, and returns the ID of the changed entity.
func (c cloud) run(ctx context.Context, r remote.Request) (entity string, err error) {
	var t task
	r.Result = &t
	if err := c.do(ctx, r); err != nil {
		return "", err
	}
	if t.ID == "" {
		return "", c.client.MalformedResponse()
	}
	err = remote.Until(ctx, func() (_ bool, err error) {
		t, err = get[task](ctx, c, "/tasks/"+url.PathEscape(t.ID))
		return t.State == "COMPLETED" || t.State == "ERROR", err
	})
	if err != nil || t.State == "COMPLETED" {
		return t.Entity.ID, err
	}
	return "", c.failureOf(t, r)
}

func (c cloud) failureOf(t task, r remote.Request) error {
	for _, step := range t.Steps {
		if len(step.Errors) > 0 {
			cause := apiError{step.Errors[0].Code, c.client.Redact(step.Errors[0].Message)}
			return cause.classify(remote.Classify(serviceName, 0, fmt.Errorf("task %s (%s): %s: %s", t.ID, t.Operation, cause.Code, cause.Message)))
		}
	}
	// No step has an error if the task could not lock its machine or its disk, and so never started.
	return fmt.Errorf("%w: task %s, for %s %s, did not start", clouddisk.ErrRaced, t.ID, r.Method, r.Path)
}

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

// errGone means that the service itself says so of the disk or the machine in
// question. A bare 404 could be a proxy's, or about the project.
var errGone = errors.New("no such disk or machine")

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

// apiError is how a request or a step of a task fails.
type apiError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// explain returns otherwise unless the code says more than a status does.
func (e apiError) explain(otherwise error) error {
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
		return remote.Explain(serviceName, http.StatusUnauthorized, errors.New(e.Message))
	case "SystemPaused":
		return remote.Explain(serviceName, http.StatusServiceUnavailable, errors.New(e.Message))
	}
	return otherwise
}

func (c cloud) do(ctx context.Context, r remote.Request) error {
	answer, err := c.client.Do(ctx, r)
	var complaint apiError
	_ = json.Unmarshal(answer.Complaint, &complaint) // without a code, the status decides
	if answer.Status == http.StatusNotFound && (complaint.Code == "" || complaint.Code == "NotFound") {
		remedy := "if it is from March 2017 or later, add /v1 to the pool's endpoint"
		if hasPrefix(c.client.URL) {
			remedy = "if it is from before March 2017, take /v1 off the pool's endpoint"
		}
		return backends.ErrUnavailable.Errorf("%s at %s does not know the path %s; %s", serviceName, c.client.URL, r.Path, remedy)
	}
	return complaint.explain(err)
}

func get[Result any](ctx context.Context, c cloud, path string) (result Result, err error) {
	err = c.do(ctx, remote.Request{Method: http.MethodGet, Path: path, Result: &result})
	return result, err
}

// list reads every page. Of each link it takes only the query, so it stays with our endpoint.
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
			return nil, c.client.Unintelligible()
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

// run makes a change, which is always a task, and returns the id of what it changed.
func (c cloud) run(ctx context.Context, r remote.Request) (entity string, err error) {
	var t task
	r.Result = &t
	if err := c.do(ctx, r); err != nil {
		return "", err
	}
	if t.ID == "" {
		return "", c.client.Unintelligible()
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
			return cause.explain(remote.Explain(serviceName, 0, fmt.Errorf("task %s (%s): %s: %s", t.ID, t.Operation, cause.Code, cause.Message)))
		}
	}
	// A task that cannot lock its machine or its disk ends before any step has begun.
	return fmt.Errorf("%w: task %s, for %s %s, did not start", clouddisk.ErrRaced, t.ID, r.Method, r.Path)
}

//go:build !lite

package gcepd

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"strings"

	"google.golang.org/api/googleapi"
)

const (
	computeScope = "https://www.googleapis.com/auth/compute"

	// apiVersion is that of the discovery document to which the tests hold these requests.
	apiVersion = "2026-11-01"
)

// api makes the Compute Engine calls that this backend needs, in one project. Google's generated
// client is not used, because it links gRPC, which slows every start of the driver and every build.
type api struct {
	client *http.Client

	// base is the project's URL.
	base string
}

func newAPI(client *http.Client, endpoint, project string) api {
	return api{client, strings.TrimSuffix(endpoint, "/") + "/projects/" + url.PathEscape(project)}
}

// call sends request as JSON, unless it is nil, and decodes the answer. A refusal is a [googleapi.Error].
func (a api) call(ctx context.Context, method, path string, request, answer any) error {
	var body bytes.Buffer
	header := http.Header{"X-Goog-Api-Version": {apiVersion}}
	if request != nil {
		header.Set("Content-Type", "application/json")
		if err := json.NewEncoder(&body).Encode(request); err != nil {
			return err
		}
	}
	r, err := http.NewRequestWithContext(ctx, method, a.base+path, &body)
	if err != nil {
		return err
	}
	r.Header = header
	response, err := a.client.Do(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if err := googleapi.CheckResponse(response); err != nil {
		return err
	}
	return json.NewDecoder(response.Body).Decode(answer)
}

// start makes a call that answers with an operation.
func (a api) start(ctx context.Context, method, path string, request any) (op operation, err error) {
	err = a.call(ctx, method, path, request, &op)
	return op, err
}

// inZone returns the path of a zone's resource, or of a method of one.
func inZone(zone string, elements ...string) string {
	path := "/zones/" + url.PathEscape(zone)
	for _, element := range elements {
		path += "/" + url.PathEscape(element)
	}
	return path
}

// listAll calls each for every page of a collection, which is "disks" or "instances". The filter may be empty.
func (a api) listAll(ctx context.Context, collection, filter string, each func(aggregatedList)) error {
	query := url.Values{}
	if filter != "" {
		query.Set("filter", filter)
	}
	for {
		var page aggregatedList
		if err := a.call(ctx, http.MethodGet, "/aggregated/"+collection+"?"+query.Encode(), nil, &page); err != nil {
			return err
		}
		if each(page); page.NextPageToken == "" {
			return nil
		}
		query.Set("pageToken", page.NextPageToken)
	}
}

func (a api) getDisk(ctx context.Context, zone, name string) (d diskResource, err error) {
	err = a.call(ctx, http.MethodGet, inZone(zone, "disks", name), nil, &d)
	return d, err
}

func (a api) getInstance(ctx context.Context, zone, name string) (i instanceResource, err error) {
	err = a.call(ctx, http.MethodGet, inZone(zone, "instances", name), nil, &i)
	return i, err
}

func (a api) insert(ctx context.Context, zone string, d diskResource) (operation, error) {
	return a.start(ctx, http.MethodPost, inZone(zone, "disks"), d)
}

// setLabels is refused if the labels have changed since they had the fingerprint.
func (a api) setLabels(ctx context.Context, zone, name string, labels map[string]string, fingerprint string) (operation, error) {
	return a.start(ctx, http.MethodPost, inZone(zone, "disks", name, "setLabels"), diskResource{Labels: labels, LabelFingerprint: fingerprint})
}

func (a api) resize(ctx context.Context, zone, name string, gib int64) (operation, error) {
	return a.start(ctx, http.MethodPost, inZone(zone, "disks", name, "resize"), diskResource{SizeGb: gib})
}

// update changes only the named fields.
func (a api) update(ctx context.Context, zone string, d diskResource, fields []string) (operation, error) {
	return a.start(ctx, http.MethodPatch, inZone(zone, "disks", d.Name)+"?"+url.Values{"paths": fields}.Encode(), d)
}

func (a api) remove(ctx context.Context, zone, name string) (operation, error) {
	return a.start(ctx, http.MethodDelete, inZone(zone, "disks", name), nil)
}

func (a api) attach(ctx context.Context, zone, instance string, d attachedDisk) (operation, error) {
	return a.start(ctx, http.MethodPost, inZone(zone, "instances", instance, "attachDisk"), d)
}

func (a api) detach(ctx context.Context, zone, instance, device string) (operation, error) {
	return a.start(ctx, http.MethodPost, inZone(zone, "instances", instance, "detachDisk")+"?"+url.Values{"deviceName": {device}}.Encode(), nil)
}

// wait returns when the operation is done, or after about two minutes.
func (a api) wait(ctx context.Context, zone, name string) (operation, error) {
	return a.start(ctx, http.MethodPost, inZone(zone, "operations", name, "wait"), nil)
}

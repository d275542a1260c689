//go:build !lite

package quobyte

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

const (
	volumeEntity = "VOLUME"
	logicalSpace = "LOGICAL_DISK_SPACE"

	// labelName is that of the one label that holds all of ours, so that they change together.
	labelName = "stowage"

	// sizeLabel has the size, in bytes, of a volume that was made with no quota.
	sizeLabel = "stowage-size"
)

var errNoAPI = backends.ErrInvalid.Errorf("this pool has no setting apiServer, so it serves only PVs with the option existing; add one to pool.yaml")

type api struct{ remote.Client }

func (b backend) connect() (api, error) {
	if b.Settings["apiServer"] == "" {
		return api{}, errNoAPI
	}
	content, err := b.states.ReadSetting("passwordFile")
	if err != nil {
		return api{}, err
	}
	password := strings.TrimSpace(string(content))
	login := base64.StdEncoding.EncodeToString([]byte(b.Settings["apiUser"] + ":" + password))
	transport, err := remote.Transport(b.states, nil)
	return api{remote.Client{
		Service: "Quobyte", URL: b.Settings["apiServer"], Transport: transport, Authorization: "Basic " + login, Secrets: []string{login, password},
	}}, err
}

// refusal is an error that the API itself returned, so the call had no effect.
type refusal struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (r *refusal) Error() string { return fmt.Sprintf("%s (code %d)", r.Message, r.Code) }

func isNameTaken(err error) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && strings.Contains(r.Message, "ENTITY_EXISTS_ALREADY")
}

// params is the JSON of a call's parameters.
type params map[string]any

// call gives no error the kind ErrNotFound. Only a list that lacks a volume says that.
func call[Result any](ctx context.Context, a api, method string, p params) (result Result, _ error) {
	p["retry"] = "INTERACTIVE" // the server is to give up too, some time
	var reply struct {
		Result *Result  `json:"result"`
		Error  *refusal `json:"error"`
	}
	body := params{"jsonrpc": "2.0", "id": "1", "method": method, "params": p}
	switch _, err := a.Do(ctx, remote.Request{Method: http.MethodPost, Path: "/", Body: body, Result: &reply}); {
	case err != nil:
		return result, err
	case reply.Error != nil:
		reply.Error.Message = a.Redact(reply.Error.Message)
		return result, backends.ErrUnavailable.Errorf("Quobyte refuses %s: %w; check the class's parameters and the rights of the pool's apiUser", method, reply.Error)
	case reply.Result == nil:
		return result, a.Unintelligible()
	}
	return *reply.Result, nil
}

func (a api) command(ctx context.Context, method string, p params) error {
	_, err := call[json.RawMessage](ctx, a, method, p)
	return err
}

type listedVolume struct {
	UUID    string `json:"volume_uuid"`
	Name    string `json:"name"`
	Erasing bool   `json:"scheduled_for_deletion"`
}

// volumes are those of every tenant, since calls after provision are not told which.
func (a api) volumes(ctx context.Context) ([]listedVolume, error) {
	result, err := call[struct {
		Volumes []listedVolume `json:"volume"`
	}](ctx, a, "getVolumeList", params{})
	return result.Volumes, err
}

func (a api) tenantID(ctx context.Context, tenant string) (string, error) {
	if remote.IsUUID(strings.ToLower(tenant)) {
		return tenant, nil
	}
	result, err := call[struct {
		ID string `json:"tenant_id"`
	}](ctx, a, "resolveTenantName", params{"tenant_name": tenant})
	if r, refused := errors.AsType[*refusal](err); refused {
		return "", backends.ErrInvalid.Errorf("Quobyte does not know the tenant %s: %w; check the class's quobyteTenant", backends.Quote(tenant), r)
	}
	return result.ID, err
}

type label struct {
	EntityType string `json:"entity_type,omitempty"`
	EntityID   string `json:"entity_id,omitempty"`
	Name       string `json:"name"`
	Value      string `json:"value"`
}

// label is empty if the volume does not have it.
func (a api) label(ctx context.Context, uuid, name string) (string, error) {
	result, err := call[struct {
		Labels []label `json:"label"`
	}](ctx, a, "getLabels", params{"filter_entity_type": volumeEntity, "filter_entity_id": uuid, "label_name": name})
	if i := slices.IndexFunc(result.Labels, func(l label) bool { return l.EntityID == uuid && l.Name == name }); i >= 0 {
		return result.Labels[i].Value, nil
	}
	return "", err
}

func (a api) setLabel(ctx context.Context, uuid, name, value string) error {
	return a.command(ctx, "setLabels", params{"label": []label{{volumeEntity, uuid, name, value}}})
}

type consumer struct {
	Type       string `json:"type"`
	Identifier string `json:"identifier"`
}

type limit struct {
	Type   string `json:"type"`
	Value  int64  `json:"value"`
	Origin string `json:"limit_type,omitempty"`
}

type quota struct {
	ID        string     `json:"id,omitempty"`
	Consumers []consumer `json:"consumer"`
	Limits    []limit    `json:"limits"`
}

// quota has only the limits that were set on the volume itself.
func (a api) quota(ctx context.Context, uuid string) (quota, error) {
	own := quota{Consumers: []consumer{{volumeEntity, uuid}}}
	result, err := call[struct {
		Quotas []quota `json:"quotas"`
	}](ctx, a, "getQuota", params{"only_entity": own.Consumers})
	for _, q := range result.Quotas {
		if len(q.Consumers) == 0 || q.Consumers[0] != own.Consumers[0] {
			continue
		}
		for _, l := range q.Limits {
			if l.Origin == "" || l.Origin == "QUOTA" {
				own.ID, own.Limits = q.ID, append(own.Limits, limit{Type: l.Type, Value: l.Value})
			}
		}
	}
	return own, err
}

func isSize(l limit) bool { return l.Type == logicalSpace }

// size is zero if there is no limit.
func (q quota) size() int64 {
	if i := slices.IndexFunc(q.Limits, isSize); i >= 0 {
		return q.Limits[i].Value
	}
	return 0
}

// setSize keeps any other limits that an operator has set.
func (a api) setSize(ctx context.Context, q quota, size int64) error {
	q.Limits = append(slices.DeleteFunc(slices.Clone(q.Limits), isSize), limit{Type: logicalSpace, Value: size})
	return a.command(ctx, "setQuota", params{"quotas": []quota{q}})
}

// erase starts at once, rather than in a maintenance window, so that the name is soon free.
func (a api) erase(ctx context.Context, uuid string) error {
	return a.command(ctx, "eraseVolume", params{"volume_uuid": uuid, "force": true})
}

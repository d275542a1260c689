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

	// labelName names the one Quobyte label that holds all of Stowage's labels, so that they change atomically.
	labelName = "stowage"

	// sizeLabel names the label that holds the size in bytes of a volume created without a quota.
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

// rpcError is a JSON-RPC error from the API itself, which means that the call had no effect.
type rpcError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (r *rpcError) Error() string { return fmt.Sprintf("%s (code %d)", r.Message, r.Code) }

func isNameTaken(err error) bool {
	r, ok := errors.AsType[*rpcError](err)
	return ok && strings.Contains(r.Message, "ENTITY_EXISTS_ALREADY")
}

// params is the JSON of a call's parameters.
type params map[string]any

// call makes one JSON-RPC call. It never returns ErrNotFound: only a volume's absence from the list proves that.
func call[Result any](ctx context.Context, a api, method string, p params) (result Result, _ error) {
	p["retry"] = "INTERACTIVE" // so that the server does not retry for ever either
	var reply struct {
		Result *Result   `json:"result"`
		Error  *rpcError `json:"error"`
	}
	body := params{"jsonrpc": "2.0", "id": "1", "method": method, "params": p}
	switch _, err := a.Do(ctx, remote.Request{Method: http.MethodPost, Path: "/", Body: body, Result: &reply}); {
	case err != nil:
		return result, err
	case reply.Error != nil:
		reply.Error.Message = a.Redact(reply.Error.Message)
		return result, backends.ErrUnavailable.Errorf("Quobyte refuses %s: %w; check the class's parameters and the rights of the pool's apiUser", method, reply.Error)
	case reply.Result == nil:
		return result, a.MalformedResponse()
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

// volumes lists the volumes of every tenant, because only provision is told a volume's tenant.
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
	if r, refused := errors.AsType[*rpcError](err); refused {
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

// label returns the value of a volume's label, or "" if it has none of that name.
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

// quota returns the limits that were set on the volume itself, without inherited ones.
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

// size returns the limit on logical space, or zero if there is none.
func (q quota) size() int64 {
	if i := slices.IndexFunc(q.Limits, isSize); i >= 0 {
		return q.Limits[i].Value
	}
	return 0
}

// setSize sets the limit on logical space, and keeps any other limits that an operator has set.
func (a api) setSize(ctx context.Context, q quota, size int64) error {
	q.Limits = append(slices.DeleteFunc(slices.Clone(q.Limits), isSize), limit{Type: logicalSpace, Value: size})
	return a.command(ctx, "setQuota", params{"quotas": []quota{q}})
}

// erase deletes a volume at once, and not in the next maintenance window, so that its name is soon free.
func (a api) erase(ctx context.Context, uuid string) error {
	return a.command(ctx, "eraseVolume", params{"volume_uuid": uuid, "force": true})
}

//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"strconv"

	"stowage/backends"
)

// This file has the few calls of openstorage's REST API that Stowage makes. Its Go client
// is not linked, because registering its protobuf types would slow every start of the driver.
// Each call takes the key of the volume whose token it is to send.

const volumesPath, snapshotsPath = "/v1/osd-volumes", "/v1/osd-snapshot"

// Values of the API's enumerations.
const (
	stateAttached      = 3 // VolumeState
	attachedInternally = 1 // AttachState

	actionOff, actionOn = 1, 2 // VolumeActionParam
)

// volume is the part of the server's account of a volume that Stowage reads.
type volume struct {
	ID      string     `json:"id"`
	Locator locator    `json:"locator"`
	Spec    storedSpec `json:"spec"`
	Source  struct {
		Parent string `json:"parent"`
	} `json:"source"`

	State         int      `json:"state"`
	AttachedState int      `json:"attached_state"`
	AttachedOn    string   `json:"attached_on"`
	AttachPath    []string `json:"attach_path"`
}

// locator is the API's word for a volume's name and labels.
type locator struct {
	Name   string            `json:"name,omitempty"`
	Labels map[string]string `json:"volume_labels,omitempty"`
}

// storedSpec is a spec as the server has it. It keeps every field,
// known or not, because a resize must send the whole spec back.
type storedSpec struct {
	volumeSpec
	fields map[string]json.RawMessage
}

func (s *storedSpec) UnmarshalJSON(text []byte) error {
	return cmp.Or(json.Unmarshal(text, &s.volumeSpec), json.Unmarshal(text, &s.fields))
}

// update is the request that relabels, resizes, attaches, mounts, unmounts or detaches a volume.
type update struct {
	Locator locator                    `json:"locator,omitzero"`
	Spec    map[string]json.RawMessage `json:"spec,omitempty"`
	Action  action                     `json:"action,omitzero"`
	Options map[string]string          `json:"options,omitempty"`
}

type action struct {
	Attach    int    `json:"attach,omitempty"`
	Mount     int    `json:"mount,omitempty"`
	MountPath string `json:"mount_path,omitempty"`
}

// outcome is in the answer to every change. The server reports most failures here, with the status 200.
type outcome struct {
	Error string `json:"error"`
}

// changed is the answer to a create or an update.
type changed struct {
	ID      string  `json:"id"`
	Outcome outcome `json:"volume_response"`
}

func volumePath(nameOrID string) string { return volumesPath + "/" + url.PathEscape(nameOrID) }

func (b backend) getVolumes(ctx context.Context, key, path string) (found []volume, err error) {
	err = b.send(ctx, key, http.MethodGet, path, nil, &found, new(outcome))
	return found, err
}

// inspect finds a volume by its name or its ID. Only an empty list means that there is no such volume.
func (b backend) inspect(ctx context.Context, key, nameOrID string) (volume, error) {
	found, err := b.getVolumes(ctx, key, volumesPath+"?"+url.Values{"VolumeID": {nameOrID}}.Encode())
	// If the request has no token, the list is also empty when the server cannot read the
	// Secret that the volume names. The volume's own URL tells the two cases apart.
	if token, _ := b.states.Credential(key); err == nil && len(found) == 0 && len(token) == 0 {
		found, err = b.getVolumes(ctx, key, volumePath(nameOrID))
	}
	if err != nil {
		return volume{}, err
	}
	if len(found) == 0 {
		return volume{}, backends.ErrNotFound.Errorf("the server at %s has no volume %s", b.Settings["endpoint"], nameOrID)
	}
	return found[0], nil
}

// enumerate returns the volumes that have the pool's label.
func (b backend) enumerate(ctx context.Context) ([]volume, error) {
	labels, err := json.Marshal(map[string]string{poolLabel: b.Pool})
	if err != nil {
		return nil, err
	}
	return b.getVolumes(ctx, "", volumesPath+"?"+url.Values{"Label": {string(labels)}}.Encode())
}

func (b backend) create(ctx context.Context, key string, l locator, spec volumeSpec) error {
	request := struct {
		Locator locator    `json:"locator"`
		Source  struct{}   `json:"source"`
		Spec    volumeSpec `json:"spec"`
	}{Locator: l, Spec: spec}
	var answer changed
	return b.send(ctx, key, http.MethodPost, volumesPath, request, &answer, &answer.Outcome)
}

// snapshot copies the volume with the given ID, and returns the ID of the copy.
func (b backend) snapshot(ctx context.Context, key, id string, l locator, readOnly bool) (string, error) {
	request := struct {
		ID       string  `json:"id"`
		Locator  locator `json:"locator"`
		ReadOnly bool    `json:"readonly,omitempty"`
	}{id, l, readOnly}
	var answer struct {
		Created changed `json:"volume_create_response"`
	}
	if err := b.send(ctx, key, http.MethodPost, snapshotsPath, request, &answer, &answer.Created.Outcome); err != nil {
		return "", err
	}
	return answer.Created.ID, nil
}

func (b backend) update(ctx context.Context, key, id string, request update) error {
	var answer changed
	return b.send(ctx, key, http.MethodPut, volumePath(id), request, &answer, &answer.Outcome)
}

func (b backend) resize(ctx context.Context, key string, v volume, size int64) error {
	if v.Spec.fields == nil {
		return backends.ErrUnavailable.Errorf("the server gives no spec for volume %s, so it cannot be resized", v.Locator.Name)
	}
	v.Spec.fields["size"] = strconv.AppendInt(nil, size, 10)
	return b.update(ctx, key, v.ID, update{Spec: v.Spec.fields})
}

func (b backend) destroy(ctx context.Context, key, id string) error {
	var answer outcome
	return b.send(ctx, key, http.MethodDelete, volumePath(id), nil, &answer, &answer)
}

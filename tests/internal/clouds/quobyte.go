package clouds

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/driver/host"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// Quobyte follows quobyte/api at 722f4fb, which is Quobyte 3.24: rpc_client.go
// for the envelope and the login, and types.go for each call, none of which has
// pages. The error for a name that is taken, the mode's digits, the client's
// arguments and its directory for each UUID are as in quobyte/quobyte-csi-driver.
//
// A volume is a tmpfs of its quota's size, and the client is a bind mount of them all.
type Quobyte struct {
	*Cloud

	// Path is a PATH that has the client, mount.quobyte.
	Path string

	t       testing.TB
	dir     string
	tenants map[string]string // their UUIDs
	volumes map[string]*QuobyteVolume
}

// QuobyteVolume is what the service knows of a volume.
type QuobyteVolume struct {
	Name, Tenant, Configuration, User, Group string

	// Limits is its quota, by resource.
	Limits map[string]int64

	uuid    string
	labels  map[string]string
	erasing bool
}

// QuobyteRegistry is the only one that the client can reach.
const QuobyteRegistry = "one.example.com:7861,two.example.com:7861"

const quobyteSpace = "LOGICAL_DISK_SPACE"

// QuobyteClient returns a script for mount.quobyte that shows the volumes in a directory. It stays for as
// long as its mount, as a FUSE client in the foreground does. The option, the final slash and the names
// USER#GROUP@VOLUME are those of SetUpAt and GetPath in Kubernetes' pkg/volume/quobyte/quobyte.go.
func QuobyteClient(dir string) string {
	return `#!/bin/sh -e
[ "$1 $2 $3 $4" = "-f -o allow-usermapping-in-volumename ` + QuobyteRegistry + `/" ]
mount --rbind ` + dir + ` "$5"
while mountpoint -q "$5"; do sleep 1; done
`
}

var errQuobyteMissing = errors.New("ENTITY_NOT_FOUND/POSIX_ERROR_NONE")

type quobyteRetry struct{ Retry string }

type quobyteLabel struct {
	Type  string `json:"entity_type"`
	ID    string `json:"entity_id"`
	Name  string `json:"name"`
	Value string `json:"value"`
}

type quobyteConsumer struct {
	Type       string `json:"type"`
	Identifier string `json:"identifier"`
}

type quobyteMethod func(params []byte) (object, error)

func quobyteCall[Params any](op func(Params) (object, error)) quobyteMethod {
	return func(text []byte) (object, error) {
		params, err := decodeStrictly[Params](bytes.NewReader(text))
		if err != nil {
			return nil, err
		}
		return op(params)
	}
}

// NewQuobyte starts a Quobyte with the tenants "DEFAULT" and "shop".
func NewQuobyte(t testing.TB) *Quobyte {
	c, server := listen(t, nil)
	q := &Quobyte{
		Cloud: c, t: t, dir: sandbox.Dir(t), volumes: map[string]*QuobyteVolume{},
		tenants: map[string]string{"DEFAULT": host.NewFilesystemID(), "shop": host.NewFilesystemID()},
	}
	// Volumes come and go in every client, but a client's unmounting does not come back.
	harness.Run(t, "sh", "-ec", `cd "$0"; mkdir volumes export bin; mount -t tmpfs quobyte volumes; mount --bind --make-slave volumes export
		printf %s "$1" >bin/mount.quobyte; chmod +x bin/*`, q.dir, QuobyteClient(q.dir+"/export"))
	t.Cleanup(func() {
		require.NoError(t, errors.Join(host.Disconnect(q.dir+"/export"), host.Disconnect(q.dir+"/volumes")))
	})
	q.Path, c.Secret = q.dir+"/bin:"+os.Getenv("PATH"), rand.Text()
	c.Pool = fmt.Sprintf("backend: quobyte\nsettings: {registry: [%s], apiServer: '%s', caFile: %s, passwordFile: %s}\n",
		strings.ReplaceAll(QuobyteRegistry, ",", ", "), c.url, c.caFile, c.writeFile(t, "password", c.Secret+"\n"))
	c.Disks = func(prefix string) int {
		return count(c, q.volumes, func(v *QuobyteVolume) bool { return strings.HasPrefix(v.Name, prefix) && !v.erasing })
	}
	isCreate := func(_ *http.Request, body []byte) bool { return bytes.Contains(body, []byte(`"createVolume"`)) }
	c.serve(server, q.dispatch(map[string]quobyteMethod{
		"createVolume": quobyteCall(q.create), "eraseVolume": quobyteCall(q.erase), "getVolumeList": quobyteCall(q.list),
		"getLabels": quobyteCall(q.getLabels), "setLabels": quobyteCall(q.setLabels), "resolveTenantName": quobyteCall(q.resolveTenant),
		"getQuota": quobyteCall(q.getQuota), "setQuota": quobyteCall(q.setQuota),
	}), isCreate, func() {})
	return q
}

// dispatch answers 200 even for a call that fails. The login and the codes are those of rpc_client.go.
func (q *Quobyte) dispatch(methods map[string]quobyteMethod) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "admin" || password != q.Secret {
			http.Error(w, "Unauthorized", http.StatusUnauthorized)
			return
		}
		call, err := decodeStrictly[struct {
			ID, JSONRPC, Method string
			Params              json.RawMessage
		}](r.Body)
		reply := object{"jsonrpc": "2.0", "id": call.ID}
		if err != nil || call.JSONRPC != "2.0" || r.Method != http.MethodPost {
			reply["error"] = object{"code": -32600}
		} else if method := methods[call.Method]; method == nil {
			reply["error"] = object{"code": -32601}
		} else if result, err := method(call.Params); err != nil {
			reply["error"] = object{"code": -32000, "message": err.Error()}
		} else {
			reply["result"] = result
		}
		answer(w, http.StatusOK, reply)
	}
}

func (q *Quobyte) path(name string) string { return filepath.Join(q.dir, "volumes", name) }

func (q *Quobyte) add(v *QuobyteVolume, mode int) {
	v.uuid, v.Limits = host.NewFilesystemID(), map[string]int64{}
	q.volumes[v.uuid] = v
	assert.NoError(q.t, os.Mkdir(q.path(v.uuid), 0o700))
	assert.NoError(q.t, unix.Mount("quobyte", q.path(v.uuid), "tmpfs", 0, "mode="+strconv.Itoa(mode)))
}

// create takes CreateVolumeRequest of types.go, which wants the tenant's UUID, and sets labels before the volume exists.
// The error for a name that is taken, and the mode in decimal digits, are those of the CSI driver's controller.go.
func (q *Quobyte) create(p struct {
	quobyteRetry
	Name          string
	Tenant        string `json:"tenant_id"`
	Configuration string `json:"configuration_name"`
	User          string `json:"root_user_id"`
	Group         string `json:"root_group_id"`
	Mode          int    `json:"access_mode"`
	Label         []quobyteLabel
},
) (object, error) {
	v := &QuobyteVolume{Name: p.Name, Configuration: p.Configuration, User: p.User, Group: p.Group, labels: map[string]string{}}
	for name, id := range q.tenants {
		if id == p.Tenant {
			v.Tenant = name
		}
	}
	if v.Tenant == "" {
		return nil, errQuobyteMissing
	}
	for _, other := range q.volumes {
		if other.Name == v.Name && other.Tenant == v.Tenant {
			return nil, errors.New("ENTITY_EXISTS_ALREADY/POSIX_ERROR_NONE")
		}
	}
	for _, l := range p.Label {
		v.labels[l.Name] = l.Value
	}
	q.add(v, p.Mode)
	return object{"volume_uuid": v.uuid}, nil
}

// erase only schedules a task, and the volume is listed meanwhile with ScheduledForDeletion of types.go.
// Unless it is forced, that waits for a maintenance window.
func (q *Quobyte) erase(p struct {
	quobyteRetry
	UUID  string `json:"volume_uuid"`
	Force bool
},
) (object, error) {
	v := q.volumes[p.UUID]
	if v == nil {
		return nil, errQuobyteMissing
	}
	if p.Force && !v.erasing {
		q.later(func() {
			_ = errors.Join(host.Disconnect(q.path(v.uuid)), os.Remove(q.path(v.uuid))) // the test may have ended
			delete(q.volumes, v.uuid)
		})
	}
	v.erasing = true
	return object{}, nil
}

// listed leaves an empty list out, as every field of types.go may be.
func listed[Item any](field string, items []Item) object {
	if len(items) == 0 {
		return object{}
	}
	return object{field: items}
}

func (q *Quobyte) list(quobyteRetry) (object, error) {
	var all []object
	for _, v := range q.volumes {
		all = append(all, object{"volume_uuid": v.uuid, "name": v.Name, "tenant_domain": q.tenants[v.Tenant], "scheduled_for_deletion": v.erasing})
	}
	return listed("volume", all), nil
}

func (q *Quobyte) resolveTenant(p struct {
	quobyteRetry
	Name string `json:"tenant_name"`
},
) (object, error) {
	if q.tenants[p.Name] == "" {
		return nil, errQuobyteMissing
	}
	return object{"tenant_id": q.tenants[p.Name]}, nil
}

func (q *Quobyte) getLabels(p struct {
	quobyteRetry
	Type string `json:"filter_entity_type"`
	ID   string `json:"filter_entity_id"`
	Name string `json:"label_name"`
},
) (object, error) {
	if v := q.volumes[p.ID]; v != nil && p.Type == "VOLUME" && v.labels[p.Name] != "" {
		return listed("label", []quobyteLabel{{p.Type, p.ID, p.Name, v.labels[p.Name]}}), nil
	}
	return object{}, nil
}

func (q *Quobyte) setLabels(p struct {
	quobyteRetry
	Label []quobyteLabel
},
) (object, error) {
	for _, l := range p.Label {
		if q.volumes[l.ID] == nil || l.Type != "VOLUME" {
			return nil, errQuobyteMissing
		}
		q.volumes[l.ID].labels[l.Name] = l.Value
	}
	return object{}, nil
}

// getQuota also has a limit that the volume only inherits: Resource_LimitType_DERIVED in types.go.
func (q *Quobyte) getQuota(p struct {
	quobyteRetry
	Only []quobyteConsumer `json:"only_entity"`
},
) (object, error) {
	var quotas []object
	for _, consumer := range p.Only {
		v := q.volumes[consumer.Identifier]
		if v == nil || consumer.Type != "VOLUME" {
			continue
		}
		var limits []object
		if v.Limits[quobyteSpace] == 0 {
			limits = append(limits, object{"type": quobyteSpace, "value": int64(1) << 40, "limit_type": "DERIVED"})
		}
		for resource, value := range v.Limits {
			limits = append(limits, object{"type": resource, "value": value, "limit_type": "QUOTA"})
		}
		quotas = append(quotas, object{"id": "quota-" + v.uuid, "consumer": []quobyteConsumer{consumer}, "limits": limits})
	}
	return listed("quotas", quotas), nil
}

type quobyteQuota struct {
	ID       string
	Consumer []quobyteConsumer
	Limits   []struct {
		Type  string
		Value int64
	}
}

// setQuota replaces all of a volume's limits, which is the stricter reading of SetQuotaRequest.
// It is what fails late: after the volume has been made.
func (q *Quobyte) setQuota(p struct {
	quobyteRetry
	Quotas []quobyteQuota
},
) (object, error) {
	if take(&q.faults.FailLate) {
		return nil, errors.New("the simulator refuses the quota")
	}
	for _, quota := range p.Quotas {
		if len(quota.Consumer) != 1 || quota.Consumer[0].Type != "VOLUME" {
			return nil, errQuobyteMissing
		}
		v := q.volumes[quota.Consumer[0].Identifier]
		if v == nil || !slices.Contains([]string{"", "quota-" + v.uuid}, quota.ID) {
			return nil, errQuobyteMissing
		}
		v.Limits = map[string]int64{}
		for _, l := range quota.Limits {
			v.Limits[l.Type] = l.Value
		}
		assert.NoError(q.t, unix.Mount("", q.path(v.uuid), "", unix.MS_REMOUNT, fmt.Sprint("size=", v.Limits[quobyteSpace])))
	}
	return object{}, nil
}

// AddVolume creates a volume without going through Stowage, and returns its directory. The client also shows it under
// each of the aliases.
func (q *Quobyte) AddVolume(name, tenant string, aliases ...string) string {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	v := &QuobyteVolume{Name: name, Tenant: tenant}
	q.add(v, 755)
	for _, alias := range aliases {
		require.NoError(q.t, os.Mkdir(q.path(alias), 0o700))
		require.NoError(q.t, unix.Mount(q.path(v.uuid), q.path(alias), "", unix.MS_BIND, ""))
	}
	return q.path(v.uuid)
}

// Inspect calls op on each volume with the name.
func (q *Quobyte) Inspect(name string, op func(*QuobyteVolume)) {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	for _, v := range q.volumes {
		if v.Name == name {
			op(v)
		}
	}
}

package clouds

import (
	"bytes"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/uuid"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

//go:embed cinder.py
var cinderScript string

const (
	cinderProject = "0123456789abcdef0123456789abcdef"
	cinderAddress = "127.0.0.1:8776"

	cinderConfig = `[DEFAULT]
host = test
my_ip = 127.0.0.1
auth_strategy = noauth
transport_url = fake://
state_path = %[1]s
api_paste_config = %[1]s/paste.ini
osapi_volume_listen = 127.0.0.1
osapi_volume_workers = 1
osapi_volume_base_URL = %[2]s
public_endpoint = %[2]s
osapi_max_limit = %[3]d
quota_volumes = 100
enabled_backends = fake
scheduler_driver_init_wait_time = 1
[fake]
volume_driver = cinder.tests.fake_driver.FakeLoggingVolumeDriver
target_helper = fake
[database]
connection = sqlite:///%[1]s/cinder.db
sqlite_synchronous = false
[oslo_concurrency]
lock_path = %[1]s
`
	cinderPipeline = `[composite:osapi_volume]
use = call:cinder.api:root_app_factory
/v3: v3
[pipeline:v3]
pipeline = faults noauth api
[filter:faults]
paste.filter_factory = cinder.api.middleware.fault:FaultWrapper.factory
[filter:noauth]
paste.filter_factory = cinder.api.middleware.auth:NoAuthMiddleware.factory
[app:api]
paste.app_factory = cinder.api.v3.router:APIRouter.factory
`
)

// openstack is real Cinder, with its fake driver. Keystone and Nova are
// simulated, after their API references (Identity v3, Compute v2.1); Nova
// attaches through Cinder's own actions, and so under Cinder's own rules.
type openstack struct {
	*Cloud
	t       testing.TB
	servers map[string]string // names by id
	busy    map[string]bool
}

type cinderVolume struct {
	ID, Name, Status string
	Size             int64
	Attachments      []struct {
		ID     string `json:"attachment_id"`
		Server string `json:"server_id"`
	}
}

// NewOpenStack starts the one that a sandbox can have at a time.
func NewOpenStack(t testing.TB, machines *Machines) *Cloud {
	sandbox.Need(t, "/usr/bin/python3")
	c, server := listen(t, machines)
	o := &openstack{Cloud: c, t: t, servers: map[string]string{string(uuid.NewUUID()): "node1-namesake"}, busy: map[string]bool{}}
	for name := range machines.Zones {
		o.servers[string(uuid.NewUUID())] = name
	}
	c.Secret = rand.Text()
	c.Pool = fmt.Sprintf("backend: cinder\nsettings: {caFile: %s, cloudsFile: %s}\n", c.caFile, c.writeFile(t, "credentials",
		"clouds: {openstack: {auth: {auth_url: '"+c.url+"/identity/v3', username: kube, password: "+c.Secret+", project_id: "+cinderProject+", user_domain_id: default}}}"))
	dir := filepath.Dir(c.writeFile(t, "paste.ini", cinderPipeline))
	c.writeFile(t, "cinder.conf", fmt.Sprintf(cinderConfig, dir, c.url, pageSize))
	daemon := (&harness.Daemon{Argv: []string{"/usr/bin/python3", c.writeFile(t, "server.py", cinderScript), dir}, Log: harness.LogFile("cinder")}).Start(t)
	t.Cleanup(func() { daemon.Kill(t) })
	harness.Await(t, func() error {
		var pools struct{ Pools []object }
		if err := o.ask(http.MethodGet, "/scheduler-stats/get_pools", nil, &pools); err != nil || len(pools.Pools) == 0 {
			return errors.Join(errors.New("the scheduler has no pool"), err)
		}
		return nil
	})
	require.NoError(t, o.ask(http.MethodPost, "/types", object{"volume_type": object{"name": "impossible", "extra_specs": object{"volume_backend_name": "none"}}}, nil))

	mux := http.NewServeMux()
	mux.HandleFunc("POST /identity/v3/auth/tokens", o.token)
	for pattern, handler := range map[string]http.HandlerFunc{
		"/v3/": o.cinder, "GET /compute/v2.1/servers/detail": o.listServers, "GET /compute/v2.1/servers/{server}": o.server,
		"POST /compute/v2.1/servers/{server}/os-volume_attachments":            o.attachVolume,
		"DELETE /compute/v2.1/servers/{server}/os-volume_attachments/{volume}": o.detachVolume,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			switch id := r.PathValue("server"); {
			case !c.accepts(r.Header.Get("X-Auth-Token")):
				answer(w, http.StatusUnauthorized, object{})
			case id != "" && o.servers[id] == "":
				answer(w, http.StatusNotFound, object{})
			case o.busy[id] && r.Method != http.MethodGet:
				answer(w, http.StatusConflict, object{})
			default:
				handler(w, r)
			}
		})
	}
	c.Disks, c.AddDisk, c.DestroyMachine = o.count, o.add, o.destroyServer
	c.serve(server, mux, isCinderCreate, c.forgetTokens)
	return c
}

func isCinderCreate(r *http.Request, _ []byte) bool {
	return r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/volumes")
}

// ask goes to Cinder directly.
func (o *openstack) ask(method, path string, body object, result any) error {
	var text []byte
	if body != nil {
		text, _ = json.Marshal(body)
	}
	request, _ := http.NewRequest(method, "http://"+cinderAddress+"/v3/"+cinderProject+path, bytes.NewReader(text))
	request.Header = http.Header{"X-Auth-Token": {"admin:" + cinderProject}, "Content-Type": {"application/json"}}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if text, _ = io.ReadAll(response.Body); response.StatusCode >= http.StatusBadRequest {
		return errors.New(string(text))
	}
	if result == nil {
		return nil
	}
	return json.Unmarshal(text, result)
}

func (o *openstack) act(volume, action string, arguments object) error {
	return o.ask(http.MethodPost, "/volumes/"+volume+"/action", object{action: arguments}, nil)
}

func (o *openstack) volume(id string) cinderVolume {
	var result struct{ Volume cinderVolume }
	assert.NoError(o.t, o.ask(http.MethodGet, "/volumes/"+id, nil, &result))
	return result.Volume
}

func (o *openstack) volumes() (all []cinderVolume) {
	for marker := ""; ; marker = "?marker=" + all[len(all)-1].ID {
		var result struct{ Volumes []cinderVolume }
		assert.NoError(o.t, o.ask(http.MethodGet, "/volumes/detail"+marker, nil, &result))
		if all = append(all, result.Volumes...); len(result.Volumes) == 0 {
			return all
		}
	}
}

func (o *openstack) count(prefix string) (n int) {
	for _, v := range o.volumes() {
		if strings.HasPrefix(v.Name, prefix) {
			n++
		}
	}
	return n
}

func (o *openstack) add(name string) (existing, file string) {
	var result struct{ Volume cinderVolume }
	require.NoError(o.t, o.ask(http.MethodPost, "/volumes", object{"volume": object{"name": name, "size": 1}}, &result))
	return result.Volume.ID, o.size(result.Volume.ID, gibibyte)
}

// destroyServer leaves its attachments in Cinder, as happens when its host is down.
func (o *openstack) destroyServer(name string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for _, v := range o.volumes() {
		if len(v.Attachments) > 0 && o.servers[v.Attachments[0].Server] == name {
			o.detach(v.ID)
		}
	}
	for id := range o.servers {
		if o.servers[id] == name {
			delete(o.servers, id)
		}
	}
}

func (o *openstack) token(w http.ResponseWriter, r *http.Request) {
	if body, _ := io.ReadAll(r.Body); !bytes.Contains(body, []byte(`"password":"`+o.Secret+`"`)) {
		answer(w, http.StatusUnauthorized, object{})
		return
	}
	token, _ := o.issueToken()
	o.tokens[token] = time.Now().Add(time.Hour) // Keystone's may be revoked before their time
	service := func(kind, path string) object {
		return object{"type": kind, "endpoints": []object{{"interface": "public", "url": o.url + path}}}
	}
	w.Header().Set("X-Subject-Token", token)
	answer(w, http.StatusCreated, object{"token": object{
		"expires_at": o.tokens[token].UTC().Format(time.RFC3339), "catalog": []object{service("volumev3", "/v3/"+cinderProject), service("compute", "/compute/v2.1")},
	}})
}

func (o *openstack) cinder(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if isCinderCreate(r, nil) && take(&o.faults.FailLate) {
		body = bytes.Replace(body, []byte(`{"volume":{`), []byte(`{"volume":{"volume_type":"impossible",`), 1)
	}
	var extension struct {
		Extend struct {
			Size int64 `json:"new_size"`
		} `json:"os-extend"`
	}
	_ = json.Unmarshal(body, &extension)
	r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	(&httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetURL(&url.URL{Scheme: "http", Host: cinderAddress})
			p.Out.Header.Set("X-Auth-Token", "admin:"+cinderProject)
		},
		ModifyResponse: func(response *http.Response) error {
			if extension.Extend.Size > 0 && response.StatusCode == http.StatusAccepted {
				o.size(filepath.Base(filepath.Dir(r.URL.Path)), extension.Extend.Size*gibibyte)
			}
			return nil
		},
	}).ServeHTTP(w, r)
}

func (o *openstack) listServers(w http.ResponseWriter, r *http.Request) {
	ids, next := page(o.servers, r.FormValue("marker"))
	result := object{}
	var found []object
	for _, id := range ids {
		found = append(found, object{"id": id, "name": o.servers[id]})
	}
	if result["servers"] = found; next != "" {
		result["servers_links"] = []object{{"rel": "next", "href": o.url + r.URL.Path + "?marker=" + next}}
	}
	answer(w, http.StatusOK, result)
}

func (o *openstack) server(w http.ResponseWriter, r *http.Request) {
	answer(w, http.StatusOK, object{"server": object{"id": r.PathValue("server"), "name": o.servers[r.PathValue("server")]}})
}

func (o *openstack) attachVolume(w http.ResponseWriter, r *http.Request) {
	var request struct{ VolumeAttachment struct{ VolumeID string } }
	_ = json.NewDecoder(r.Body).Decode(&request)
	id, server := request.VolumeAttachment.VolumeID, r.PathValue("server")
	if err := o.act(id, "os-reserve", object{}); err != nil {
		answer(w, http.StatusBadRequest, object{"badRequest": object{"message": err.Error()}})
		return
	}
	o.busy[server] = true
	o.later(func() {
		if o.busy[server] = false; take(&o.faults.FailLate) {
			assert.NoError(o.t, o.act(id, "os-unreserve", object{}))
			return
		}
		o.size(id, o.volume(id).Size*gibibyte)
		o.attach(o.servers[server], id, "", map[string]string{"serial": id[:20]})
		assert.NoError(o.t, o.act(id, "os-attach", object{"instance_uuid": server, "mountpoint": "/dev/vdb"}))
	})
	answer(w, http.StatusOK, object{"volumeAttachment": object{"volumeId": id, "device": "/dev/vdb"}})
}

func (o *openstack) detachVolume(w http.ResponseWriter, r *http.Request) {
	v, server := o.volume(r.PathValue("volume")), r.PathValue("server")
	if len(v.Attachments) == 0 || v.Attachments[0].Server != server {
		answer(w, http.StatusNotFound, object{})
		return
	}
	assert.NoError(o.t, o.act(v.ID, "os-begin_detaching", object{}))
	o.busy[server] = true
	o.later(func() {
		o.busy[server] = false
		o.detach(v.ID)
		assert.NoError(o.t, o.act(v.ID, "os-detach", object{"attachment_id": v.Attachments[0].ID}))
	})
	w.WriteHeader(http.StatusAccepted)
}

package clouds

import (
	"bytes"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"slices"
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

	// UnluckySize is the size in GiB to which Cinder's driver fails to grow a volume.
	UnluckySize = 13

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
[key_manager]
backend = cinder.keymgr.conf_key_mgr.ConfKeyManager
fixed_key = 0000000000000000000000000000000000000000000000000000000000000000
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

// OpenStack is real Cinder, with its fake driver and the one zone "nova". It has the volume
// types "fast", "encrypted" and "multiattach". Keystone is simulated after its API reference, and so is Nova.
type OpenStack struct {
	*Cloud
	t       testing.TB
	servers map[string]*novaServer // by id

	// newStatus is shown in the place of "maintenance", as one of a later Cinder.
	newStatus string
}

// CinderVolume is a volume as Cinder shows it.
type CinderVolume struct {
	ID, Name, Status       string
	Size                   int64
	Encrypted, Multiattach bool
	Type                   string `json:"volume_type"`
	Zone                   string `json:"availability_zone"`
	Attachments            []struct{}
}

// NewOpenStack starts an OpenStack. A sandbox can run only one at a time.
func NewOpenStack(t testing.TB, machines *Machines) *OpenStack {
	sandbox.Need(t, "/usr/bin/python3")
	c, server := listen(t, machines)
	o := &OpenStack{Cloud: c, t: t, servers: map[string]*novaServer{}}
	for _, name := range append(slices.Collect(maps.Keys(machines.Zones)), Namesake) {
		id := string(uuid.NewUUID())
		o.servers[id] = &novaServer{id: id, name: name, attachments: map[string]string{}}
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
	o.addType("impossible", object{"volume_backend_name": "none"})
	o.addType("fast", object{})
	o.addType("multiattach", object{"multiattach": "<is> True"})
	luks := object{"provider": "luks", "cipher": "aes-xts-plain64", "key_size": 256, "control_location": "front-end"}
	require.NoError(t, o.ask(http.MethodPost, "/types/"+o.addType("encrypted", object{})+"/encryption", object{"encryption": luks}, nil))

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
			case id != "" && o.servers[id] == nil:
				answer(w, http.StatusNotFound, object{})
			default:
				handler(w, r)
			}
		})
	}
	c.Disks, c.AddDisk, c.DestroyMachine = o.count, o.add, o.destroyServer
	c.SetStatus, c.BlockedStatus, c.BeginDetach = o.setStatus, "backing-up", o.beginDetach
	c.FailsChanges, c.Paged = true, true
	c.serve(server, mux, isCinderCreate, c.forgetTokens)
	return o
}

func (o *OpenStack) addType(name string, specs object) (id string) {
	var result struct {
		Type struct{ ID string } `json:"volume_type"`
	}
	require.NoError(o.t, o.ask(http.MethodPost, "/types", object{"volume_type": object{"name": name, "extra_specs": specs}}, &result))
	return result.Type.ID
}

func isCinderCreate(r *http.Request, _ []byte) bool {
	return r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/volumes")
}

// ask goes to Cinder directly.
func (o *OpenStack) ask(method, path string, body object, result any) error {
	var text []byte
	if body != nil {
		text, _ = json.Marshal(body)
	}
	request, _ := http.NewRequest(method, "http://"+cinderAddress+"/v3/"+cinderProject+path, bytes.NewReader(text))
	request.Header = http.Header{"X-Auth-Token": {"admin:" + cinderProject}, "Content-Type": {"application/json"}, "Openstack-Api-Version": {"volume 3.44"}}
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

func (o *OpenStack) act(volume, action string, arguments object) error {
	return o.ask(http.MethodPost, "/volumes/"+volume+"/action", object{action: arguments}, nil)
}

func (o *OpenStack) volume(id string) CinderVolume {
	var result struct{ Volume CinderVolume }
	assert.NoError(o.t, o.ask(http.MethodGet, "/volumes/"+id, nil, &result))
	return result.Volume
}

func (o *OpenStack) volumes() (all []CinderVolume) {
	for marker := ""; ; marker = "?marker=" + all[len(all)-1].ID {
		var result struct{ Volumes []CinderVolume }
		assert.NoError(o.t, o.ask(http.MethodGet, "/volumes/detail"+marker, nil, &result))
		if all = append(all, result.Volumes...); len(result.Volumes) == 0 {
			return all
		}
	}
}

func (o *OpenStack) count(prefix string) (n int) {
	for _, v := range o.volumes() {
		if strings.HasPrefix(v.Name, prefix) {
			n++
		}
	}
	return n
}

func (o *OpenStack) add(name string) (existing, file string) {
	var result struct{ Volume CinderVolume }
	require.NoError(o.t, o.ask(http.MethodPost, "/volumes", object{"volume": object{"name": name, "size": 1}}, &result))
	return result.Volume.ID, o.size(result.Volume.ID, gibibyte)
}

// Volume returns the volume whose name starts with prefix.
func (o *OpenStack) Volume(prefix string) CinderVolume {
	found := slices.DeleteFunc(o.volumes(), func(v CinderVolume) bool { return !strings.HasPrefix(v.Name, prefix) })
	if !assert.Len(o.t, found, 1) {
		return CinderVolume{}
	}
	return found[0]
}

// setStatus is an administrator's reset, after which Cinder applies its own rules for that status.
func (o *OpenStack) setStatus(prefix, status string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	v := o.Volume(prefix)
	if o.newStatus = ""; status == "" {
		status = map[bool]string{true: "available", false: "in-use"}[len(v.Attachments) == 0]
	}
	if o.act(v.ID, "os-reset_status", object{"status": status}) != nil {
		o.newStatus = status
		require.NoError(o.t, o.act(v.ID, "os-reset_status", object{"status": "maintenance"}))
	}
}

func (o *OpenStack) token(w http.ResponseWriter, r *http.Request) {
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

func (o *OpenStack) cinder(w http.ResponseWriter, r *http.Request) {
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
	if (extension.Extend.Size > 0 || r.Method == http.MethodDelete) && take(&o.faults.FailChange) {
		// The volume gets its status back if the scheduler finds no room to extend it
		// (scheduler/manager.py), or the driver finds it too busy to delete (volume/manager.py).
		w.WriteHeader(http.StatusAccepted)
		return
	}
	r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	(&httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetURL(&url.URL{Scheme: "http", Host: cinderAddress})
			p.Out.Header.Set("X-Auth-Token", "admin:"+cinderProject)
		},
		ModifyResponse: func(response *http.Response) error {
			if size := extension.Extend.Size; size > 0 && size != UnluckySize && response.StatusCode == http.StatusAccepted {
				o.size(filepath.Base(filepath.Dir(r.URL.Path)), size*gibibyte)
			}
			if o.newStatus == "" {
				return nil
			}
			defer response.Body.Close()
			text, err := io.ReadAll(response.Body)
			response.Header.Del("Content-Length")
			response.Body = io.NopCloser(strings.NewReader(strings.ReplaceAll(string(text), "maintenance", o.newStatus)))
			return err
		},
	}).ServeHTTP(w, r)
}

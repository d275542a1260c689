package clouds

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// GCEZone is what every machine's zone starts with.
const GCEZone = "europe-west1-"

// gce follows the discovery document of Compute Engine v1. Its routes come from
// there, and a request that does not validate against it fails the test.
type gce struct {
	*Cloud
	t          testing.TB
	disks      map[string]*gceDisk // by ZONE/NAME
	operations map[string]*gceOperation
	busy       map[string]bool
}

type gceDisk struct {
	Name        string            `json:"name"`
	Zone        string            `json:"zone"`
	Size        int64             `json:"sizeGb,string"`
	Status      string            `json:"status"`
	Labels      map[string]string `json:"labels,omitempty"`
	Fingerprint string            `json:"labelFingerprint"`
	Users       []string          `json:"users,omitempty"`
	deviceName  string
}

type gceOperation struct {
	done    <-chan struct{}
	failure string
}

// gceRequest has the fields of every request's body.
type gceRequest struct {
	gceDisk
	Type, Source, DeviceName string
}

// gceError is a status and a reason.
type gceError struct {
	status int
	reason string
}

var (
	gceNotFound = &gceError{http.StatusNotFound, "notFound"}
	gceInvalid  = &gceError{http.StatusBadRequest, "invalid"}
	gceNotReady = &gceError{http.StatusBadRequest, "resourceNotReady"}
	gceInUse    = &gceError{http.StatusBadRequest, "resourceInUseByAnotherResource"}
	gceLabel    = regexp.MustCompile(`^[a-z][-_a-z0-9]{0,62}=[-_a-z0-9]{0,63}$`)
)

type gceHandler func(*http.Request, gceRequest) (any, *gceError)

// NewGCE starts a Compute Engine with the project "shop-1234".
func NewGCE(t testing.TB, machines *Machines) *Cloud {
	c, server := listen(t, machines)
	g := &gce{Cloud: c, t: t, disks: map[string]*gceDisk{}, operations: map[string]*gceOperation{}, busy: map[string]bool{}}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	c.Secret = "stowage@example.com" // the key is of no use without it
	encoded := string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}))
	account, _ := json.Marshal(object{"type": "service_account", "client_email": c.Secret, "private_key": encoded, "token_uri": c.url + "/token"})
	c.Pool = fmt.Sprintf("backend: gcepd\nsettings: {project: shop-1234, endpoint: '%s/compute/v1/', caFile: %s, credentialsFile: %s}\n",
		c.url, c.caFile, c.writeFile(t, "credentials", string(account)))

	mux, document := http.NewServeMux(), loadDiscovery(t)
	mux.HandleFunc("POST /token", func(w http.ResponseWriter, r *http.Request) { g.token(w, r, &key.PublicKey) })
	for id, handler := range map[string]gceHandler{
		"disks.insert": g.insert, "disks.get": g.get, "disks.delete": g.delete, "disks.resize": g.resize, "disks.setLabels": g.setLabels,
		"disks.aggregatedList": g.listDisks, "instances.aggregatedList": g.listInstances, "instances.get": g.instance,
		"instances.attachDisk": g.attachDisk, "instances.detachDisk": g.detachDisk, "zoneOperations.wait": g.wait,
	} {
		resource, name, _ := strings.Cut(id, ".")
		m := document.Resources[resource].Methods[name]
		mux.Handle(m.HTTPMethod+" /compute/v1/"+m.Path, g.route(document, m, handler))
	}
	c.Disks = func(prefix string) int {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		return len(slices.DeleteFunc(slices.Collect(maps.Values(g.disks)), func(d *gceDisk) bool { return !strings.HasPrefix(d.Name, prefix) }))
	}
	c.AddDisk = func(name string) (string, string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		id := GCEZone + "1/" + name
		g.disks[id] = &gceDisk{Name: name, Zone: "zones/" + GCEZone + "1", Size: 1, Status: "READY", Fingerprint: rand.Text()}
		return name, g.size(id, gibibyte)
	}
	c.DestroyMachine = func(name string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(g.Zones, name)
		for id, d := range g.attachedTo(name) {
			g.detach(id)
			d.Users = nil
		}
	}
	c.serve(server, mux, func(r *http.Request, _ []byte) bool {
		return r.Method == http.MethodPost && path.Base(r.URL.Path) == "disks"
	}, c.forgetTokens)
	return c
}

// token follows RFC 7523.
func (g *gce) token(w http.ResponseWriter, r *http.Request, key *rsa.PublicKey) {
	assertion := r.FormValue("assertion")
	dot := strings.LastIndex(assertion, ".")
	signature, _ := base64.RawURLEncoding.DecodeString(assertion[dot+1:])
	signed := assertion[:max(dot, 0)]
	claims, _ := base64.RawURLEncoding.DecodeString(signed[strings.Index(signed, ".")+1:])
	if sum := sha256.Sum256([]byte(signed)); rsa.VerifyPKCS1v15(key, crypto.SHA256, sum[:], signature) != nil || !strings.Contains(string(claims), `"iss":"`+g.Secret+`"`) {
		answer(w, http.StatusBadRequest, object{"error": "invalid_grant"})
		return
	}
	token, life := g.issueToken()
	answer(w, http.StatusOK, object{"access_token": token, "token_type": "Bearer", "expires_in": life})
}

func (g *gce) route(document discovery, m method, handler gceHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		text, _ := io.ReadAll(r.Body)
		var body, result any
		var request gceRequest
		_, _ = json.Unmarshal(text, &body), json.Unmarshal(text, &request)
		failure := &gceError{http.StatusUnauthorized, "authError"}
		if err := document.check(m, r, body); err != nil {
			g.t.Errorf("%s %s is not valid: %v", r.Method, r.URL, err)
			failure = gceInvalid
		} else if g.accepts(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")) {
			result, failure = handler(r, request)
		}
		if failure != nil {
			answer(w, failure.status, object{"error": object{"code": failure.status, "errors": []object{{"reason": failure.reason, "message": failure.reason}}}})
			return
		}
		_ = json.NewEncoder(w).Encode(result)
	}
}

// operate runs one operation at a time on a resource. effect returns a code if it fails.
func (g *gce) operate(r *http.Request, resource string, effect func() string) (any, *gceError) {
	name, op := "operation-"+strings.ToLower(rand.Text()), &gceOperation{}
	g.busy[resource], g.operations[name] = true, op
	op.done = g.later(func() { op.failure, g.busy[resource] = effect(), false })
	return object{"name": name, "zone": "zones/" + r.PathValue("zone"), "status": "RUNNING"}, nil
}

func (g *gce) wait(r *http.Request, _ gceRequest) (any, *gceError) {
	op := g.operations[r.PathValue("operation")]
	if op == nil {
		return nil, gceNotFound
	}
	g.unlocked(func() { <-op.done })
	if op.failure == "" {
		return object{"status": "DONE"}, nil
	}
	return object{"status": "DONE", "httpErrorStatusCode": 503, "error": object{"errors": []object{{"code": op.failure, "message": op.failure}}}}, nil
}

// idle returns a disk that nothing is being done to.
func (g *gce) idle(id string) (*gceDisk, *gceError) {
	if g.disks[id] == nil {
		return nil, gceNotFound
	}
	if g.busy[id] {
		return nil, gceNotReady
	}
	return g.disks[id], nil
}

func diskID(r *http.Request) string {
	return r.PathValue("zone") + "/" + r.PathValue("disk") + r.PathValue("resource")
}

func validLabels(labels map[string]string) bool {
	for key, value := range labels {
		if !gceLabel.MatchString(key + "=" + value) {
			return false
		}
	}
	return len(labels) <= 64
}

func (g *gce) insert(r *http.Request, request gceRequest) (any, *gceError) {
	d, id := request.gceDisk, diskID(r)+request.Name
	if g.disks[id] != nil {
		return nil, &gceError{http.StatusConflict, "alreadyExists"}
	}
	if !validLabels(d.Labels) || d.Size < 1 || !strings.Contains(request.Type, "zones/"+r.PathValue("zone")+"/diskTypes/pd-") {
		return nil, gceInvalid
	}
	d.Zone, d.Status, d.Fingerprint = "zones/"+r.PathValue("zone"), "CREATING", rand.Text()
	g.disks[id] = &d
	return g.operate(r, id, func() string {
		if take(&g.faults.FailLate) {
			d.Status = "FAILED"
			return "INTERNAL_ERROR"
		}
		g.size(id, d.Size*gibibyte)
		d.Status = "READY"
		return ""
	})
}

func (g *gce) get(r *http.Request, _ gceRequest) (any, *gceError) {
	if d := g.disks[diskID(r)]; d != nil {
		return d, nil
	}
	return nil, gceNotFound
}

func (g *gce) delete(r *http.Request, _ gceRequest) (any, *gceError) {
	d, failure := g.idle(diskID(r))
	if failure != nil {
		return nil, failure
	}
	if len(d.Users) > 0 {
		return nil, gceInUse
	}
	id := diskID(r)
	d.Status = "DELETING"
	return g.operate(r, id, func() string { delete(g.disks, id); g.destroy(id); return "" })
}

func (g *gce) resize(r *http.Request, request gceRequest) (any, *gceError) {
	d, failure := g.idle(diskID(r))
	if failure != nil {
		return nil, failure
	}
	if request.Size <= d.Size {
		return nil, gceInvalid
	}
	id := diskID(r)
	return g.operate(r, id, func() string { d.Size = request.Size; g.size(id, d.Size*gibibyte); return "" })
}

func (g *gce) setLabels(r *http.Request, request gceRequest) (any, *gceError) {
	switch d, failure := g.idle(diskID(r)); {
	case failure != nil:
		return nil, failure
	case request.Fingerprint != d.Fingerprint:
		return nil, &gceError{http.StatusPreconditionFailed, "conditionNotMet"}
	case !validLabels(request.Labels):
		return nil, gceInvalid
	default:
		return g.operate(r, diskID(r), func() string { d.Labels, d.Fingerprint = request.Labels, rand.Text(); return "" })
	}
}

// listDisks filters each page, and so gives empty ones, as the service may.
func (g *gce) listDisks(r *http.Request, _ gceRequest) (any, *gceError) {
	ids, next := page(g.disks, r.FormValue("pageToken"))
	items := map[string]map[string][]*gceDisk{}
	for _, id := range ids {
		if d, filter := g.disks[id], r.FormValue("filter"); filter == "" || filter == fmt.Sprintf("name = %q", d.Name) {
			items[d.Zone] = map[string][]*gceDisk{"disks": append(items[d.Zone]["disks"], d)}
		}
	}
	return object{"items": items, "nextPageToken": next}, nil
}

func (g *gce) listInstances(r *http.Request, _ gceRequest) (any, *gceError) {
	names, next := page(g.Zones, r.FormValue("pageToken"))
	items := object{"zones/" + GCEZone + "empty": object{"warning": object{"code": "NO_RESULTS_ON_PAGE"}}}
	for _, name := range names {
		items["zones/"+GCEZone+g.Zones[name]] = object{"instances": []object{{"name": name}}}
	}
	return object{"items": items, "nextPageToken": next}, nil
}

func (g *gce) attachedTo(instance string) map[string]*gceDisk {
	disks := maps.Clone(g.disks)
	maps.DeleteFunc(disks, func(_ string, d *gceDisk) bool { return !slices.Contains(d.Users, "instances/"+instance) })
	return disks
}

func (g *gce) hasInstance(r *http.Request) bool {
	return GCEZone+g.Zones[r.PathValue("instance")] == r.PathValue("zone")
}

func (g *gce) instance(r *http.Request, _ gceRequest) (any, *gceError) {
	if !g.hasInstance(r) {
		return nil, gceNotFound
	}
	disks := []object{{"source": "disks/boot", "deviceName": "persistent-disk-0"}}
	for _, d := range g.attachedTo(r.PathValue("instance")) {
		disks = append(disks, object{"source": g.url + "/compute/v1/projects/shop-1234/" + d.Zone + "/disks/" + d.Name, "deviceName": d.deviceName})
	}
	return object{"disks": disks}, nil
}

func (g *gce) attachDisk(r *http.Request, request gceRequest) (any, *gceError) {
	id, instance := r.PathValue("zone")+"/"+path.Base(request.Source), r.PathValue("instance")
	switch d, failure := g.idle(id); {
	case !g.hasInstance(r):
		return nil, gceNotFound
	case failure != nil:
		return nil, failure
	case g.busy[instance]:
		return nil, gceNotReady
	default:
		return g.operate(r, instance, func() string {
			if take(&g.faults.FailLate) {
				return "INTERNAL_ERROR"
			}
			if len(d.Users) > 0 {
				return "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE"
			}
			d.Users, d.deviceName = []string{"instances/" + instance}, request.DeviceName
			g.attach(instance, id, "", page83(2, 1, "Google  PersistentDisk  "+d.deviceName))
			return ""
		})
	}
}

func (g *gce) detachDisk(r *http.Request, _ gceRequest) (any, *gceError) {
	instance := r.PathValue("instance")
	if !g.hasInstance(r) {
		return nil, gceNotFound
	}
	if g.busy[instance] {
		return nil, gceNotReady
	}
	for id, d := range g.attachedTo(instance) {
		if d.deviceName == r.FormValue("deviceName") {
			return g.operate(r, instance, func() string { g.detach(id); d.Users = nil; return "" })
		}
	}
	return nil, gceInvalid
}

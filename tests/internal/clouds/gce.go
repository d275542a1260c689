package clouds

import (
	"cmp"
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
	"net/http"
	"path"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// GCEZone is what every machine's zone starts with.
const GCEZone = "europe-west1-"

// GCE follows the discovery document of Compute Engine v1. Its routes come from there, and a request
// that does not validate against it fails the test. So does a behaviour, unless its comment names another
// source. "The CSI driver" is kubernetes-sigs/gcp-compute-persistent-disk-csi-driver.
type GCE struct {
	*Cloud
	t          testing.TB
	disks      map[string]*gceDisk // by ZONE/NAME
	operations map[string]*gceOperation
	busy       map[string]bool

	// machineTypes has those that are not n2-standard-2.
	machineTypes map[string]string

	// unreachable is the zone that is down, if one is.
	unreachable string

	// throttleLate makes the next operation fail for its rate.
	throttleLate bool
}

type gceDisk struct {
	Name        string            `json:"name"`
	Zone        string            `json:"zone"`
	Type        string            `json:"type"`
	Size        int64             `json:"sizeGb,string"`
	IOPS        int64             `json:"provisionedIops,string,omitempty"`
	Throughput  int64             `json:"provisionedThroughput,string,omitempty"`
	Status      string            `json:"status"`
	Labels      map[string]string `json:"labels,omitempty"`
	Fingerprint string            `json:"labelFingerprint"`
	Users       []string          `json:"users,omitempty"`
	deviceName  string
}

func (d *gceDisk) id() string { return path.Base(d.Zone) + "/" + d.Name }

type gceOperation struct {
	done    <-chan struct{}
	failure string
}

// gceRequest has the fields of every request's body.
type gceRequest struct {
	gceDisk
	Source, DeviceName string
}

// gceError is a status and a reason, and a message if the client needs one.
type gceError struct {
	status          int
	reason, message string
}

func (e *gceError) write(w http.ResponseWriter) {
	message := cmp.Or(e.message, e.reason)
	answer(w, e.status, object{"error": object{"code": e.status, "message": message, "errors": []object{{"reason": e.reason, "message": message}}}})
}

var (
	// These reasons are the ones that gce_disks.go of kubernetes/legacy-cloud-providers looks for.
	gceNotFound = &gceError{status: http.StatusNotFound, reason: "notFound"}
	gceExists   = &gceError{status: http.StatusConflict, reason: "alreadyExists"}
	gceInUse    = &gceError{status: http.StatusBadRequest, reason: "resourceInUseByAnotherResource"}

	// "Compute Engine rate quotas" gives this status and reason, and no Retry-After.
	gceThrottled = &gceError{status: http.StatusForbidden, reason: "rateLimitExceeded", message: "Rate Limit Exceeded"}

	// gceNotReady answers a second operation on one resource. That is the strictest case, and no source promises it.
	gceNotReady = &gceError{status: http.StatusBadRequest, reason: "resourceNotReady"}

	gceInvalid = &gceError{status: http.StatusBadRequest, reason: "invalid"}
	gceLabel   = regexp.MustCompile(`^[a-z][-_a-z0-9]{0,62}=[-_a-z0-9]{0,63}$`)
)

type gceHandler func(*http.Request, gceRequest) (any, *gceError)

// NewGCE starts a Compute Engine with the project "shop-1234".
func NewGCE(t testing.TB, machines *Machines) *GCE {
	c, server := listen(t, machines)
	g := &GCE{Cloud: c, t: t, disks: map[string]*gceDisk{}, operations: map[string]*gceOperation{}, busy: map[string]bool{}, machineTypes: map[string]string{}}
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
		"disks.insert": g.insert, "disks.get": g.get, "disks.delete": g.delete, "disks.resize": g.resize, "disks.update": g.update, "disks.setLabels": g.setLabels,
		"disks.aggregatedList": g.listDisks, "instances.aggregatedList": g.listInstances, "instances.get": g.instance,
		"instances.attachDisk": g.attachDisk, "instances.detachDisk": g.detachDisk, "zoneOperations.wait": g.wait,
	} {
		resource, name, _ := strings.Cut(id, ".")
		m := document.Resources[resource].Methods[name]
		mux.Handle(m.HTTPMethod+" /compute/v1/"+m.Path, g.route(document, m, handler))
	}
	c.Paged, c.FailsChanges = true, true
	c.throttle = func(w http.ResponseWriter) time.Duration { gceThrottled.write(w); return time.Second }
	c.Disks = func(prefix string) int { return count(c, g.disks, gceNamed(prefix)) }
	c.SetStatus = func(prefix, status string) {
		each(c, g.disks, gceNamed(prefix), func(d *gceDisk) { d.Status = cmp.Or(status, "READY") })
	}
	// Disk.users is a list, since a disk can be attached read-only to many instances.
	c.Share = func(prefix, machine string) {
		each(c, g.disks, gceNamed(prefix), func(d *gceDisk) { d.Users = append(d.Users, "instances/"+machine) })
	}
	c.AddDisk = func(name string) (string, string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		id := GCEZone + "1/" + name
		g.disks[id] = &gceDisk{Name: name, Zone: "zones/" + GCEZone + "1", Type: "pd-standard", Size: 1, Status: "READY", Fingerprint: rand.Text()}
		return name, g.size(id, gibibyte)
	}
	c.DestroyMachine = func(name string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(g.Zones, name)
		for _, d := range g.attachedTo(name) {
			g.release(d, name) // AttachedDisk.autoDelete is false
		}
	}
	c.serve(server, mux, func(r *http.Request, _ []byte) bool {
		return r.Method == http.MethodPost && path.Base(r.URL.Path) == "disks"
	}, c.forgetTokens)
	return g
}

func gceNamed(prefix string) func(*gceDisk) bool {
	return func(d *gceDisk) bool { return strings.HasPrefix(d.Name, prefix) }
}

// GCEDisk is what a test can ask of a disk.
type GCEDisk struct {
	Zone, Type            string
	GiB, IOPS, Throughput int64
}

// Inspect returns the disk whose name starts with prefix.
func (g *GCE) Inspect(prefix string) (found GCEDisk) {
	each(g.Cloud, g.disks, gceNamed(prefix), func(d *gceDisk) {
		found = GCEDisk{path.Base(d.Zone), path.Base(d.Type), d.Size, d.IOPS, d.Throughput}
	})
	return found
}

// SetMachineType changes an instance's machine type.
func (g *GCE) SetMachineType(instance, machineType string) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.machineTypes[instance] = machineType
}

// CutOff makes a zone unreachable for list calls. An empty zone undoes that.
func (g *GCE) CutOff(zone string) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.unreachable = zone
}

// ThrottleLate makes the next operation be accepted and then fail with a rate-limit code, taken from the CSI driver's
// codeForGCEOpError.
func (g *GCE) ThrottleLate() {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.throttleLate = true
}

// token follows RFC 7523.
func (g *GCE) token(w http.ResponseWriter, r *http.Request, key *rsa.PublicKey) {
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

func (g *GCE) route(document discovery, m method, handler gceHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		text, _ := io.ReadAll(r.Body)
		var body, result any
		var request gceRequest
		_, _ = json.Unmarshal(text, &body), json.Unmarshal(text, &request)
		failure := &gceError{status: http.StatusUnauthorized, reason: "authError"}
		if err := document.check(m, r, body); err != nil {
			g.t.Errorf("%s %s is not valid: %v", r.Method, r.URL, err)
			failure = gceInvalid
		} else if g.accepts(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")) {
			result, failure = handler(r, request)
		}
		if failure != nil {
			failure.write(w)
			return
		}
		_ = json.NewEncoder(w).Encode(result)
	}
}

// operate runs one operation at a time on a resource. effect returns a code if it
// fails, which is one from the CSI driver's codeForGCEOpError.
func (g *GCE) operate(r *http.Request, resource string, effect func() string) (any, *gceError) {
	name, op := "operation-"+strings.ToLower(rand.Text()), &gceOperation{}
	g.busy[resource], g.operations[name] = true, op
	if take(&g.throttleLate) {
		effect = func() string { return "RESOURCE_OPERATION_RATE_EXCEEDED" }
	}
	op.done = g.later(func() { op.failure, g.busy[resource] = effect(), false })
	return object{"name": name, "zone": "zones/" + r.PathValue("zone"), "status": "RUNNING"}, nil
}

// change is operate for what Faults.FailChange strikes.
func (g *GCE) change(r *http.Request, resource string, effect func()) (any, *gceError) {
	return g.operate(r, resource, func() string {
		if take(&g.faults.FailChange) {
			return "INTERNAL_ERROR"
		}
		effect()
		return ""
	})
}

func (g *GCE) wait(r *http.Request, _ gceRequest) (any, *gceError) {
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

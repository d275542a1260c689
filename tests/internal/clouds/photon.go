package clouds

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"stowage/driver/host"
)

const (
	photonProject = "7d3f1c2e-5b8a-4e6f-9c0d-1a2b3c4d5e6f"

	// photonQuota is the most GiB that the project may have.
	photonQuota = 100
)

// Photon follows the API front end in vmware-archive/photon-controller at
// 582d17006: the classes under resources/ for routes, DiskCreateSpec for what is
// valid, DiskState for what may be done when, ErrorCode, AuthFilter and
// PaginationUtils, and TaskCommand with the disks' step commands for tasks. So a
// disk cannot be resized or tagged again, and any number may share a name.
type Photon struct {
	*Cloud
	disks    map[string]*photonDisk
	machines map[string]photonMachine
	tasks    map[string]*photonTask

	// locked has the disks and machines that a task is working on.
	locked map[string]bool

	// pages has the rest of each list that has been begun.
	pages map[string]func() object

	// silentHost makes the next creation fail with no word from the host.
	silentHost bool

	// prefix starts every route.
	prefix string
}

type photonSpec struct {
	Name     string   `json:"name"`
	Kind     string   `json:"kind"`
	Flavor   string   `json:"flavor"`
	Capacity int64    `json:"capacityGb"`
	Tags     []string `json:"tags"`
}

type photonDisk struct {
	photonSpec
	ID        string   `json:"id"`
	State     string   `json:"state"`
	Datastore string   `json:"datastore,omitempty"`
	VMs       []string `json:"vms"`
}

type photonMachine struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

type photonTask struct {
	ID        string            `json:"id"`
	Operation string            `json:"operation"`
	State     string            `json:"state"`
	Queued    int64             `json:"queuedTime"`
	Entity    map[string]string `json:"entity"`
	Steps     []object          `json:"steps"`
}

// refusal is a status, and the service's word for what is wrong.
type refusal struct {
	status int
	code   string
}

func (r refusal) photon() (int, object) {
	return r.status, object{"code": r.code, "message": "the simulator says " + r.code}
}

var (
	photonNoDisk    = refusal{http.StatusNotFound, "DiskNotFound"}
	photonNoMachine = refusal{http.StatusNotFound, "VmNotFound"}
	photonInvalid   = refusal{http.StatusBadRequest, "InvalidEntity"}
	photonState     = refusal{http.StatusBadRequest, "StateError"}
	photonName      = regexp.MustCompile(`^[a-zA-Z][a-zA-Z0-9-]{0,62}$`)
)

// NewPhoton starts a Photon Controller with the flavors "standard" and "fast".
func NewPhoton(t testing.TB, machines *Machines) *Photon { return newPhoton(t, machines, "") }

// NewLaterPhoton starts one as photon-controller-go-sdk has expected it since March 2017: with
// rootUrl of restclient.go before every route, and tokenScope of auth.go. Its Pool lacks that prefix.
func NewLaterPhoton(t testing.TB, machines *Machines) *Photon { return newPhoton(t, machines, "/v1") }

func newPhoton(t testing.TB, machines *Machines, prefix string) *Photon {
	c, server := listen(t, machines)
	p := &Photon{
		Cloud: c, disks: map[string]*photonDisk{}, machines: map[string]photonMachine{}, tasks: map[string]*photonTask{},
		locked: map[string]bool{}, pages: map[string]func() object{}, prefix: prefix,
	}
	for name := range machines.Zones {
		id := host.NewFilesystemID()
		p.machines[id] = photonMachine{id, name}
	}
	// Tokens come from elsewhere, so it is the pool's file that is renewed.
	renew := func() string {
		c.Secret = rand.Text()
		return c.writeFile(t, "token", c.Secret+"\n")
	}
	c.Pool = fmt.Sprintf("backend: photon\nsettings: {endpoint: '%s', project: %s, defaultFlavor: standard, caFile: %s, tokenFile: %s}\n", c.url, photonProject, c.caFile, renew())
	c.Immutable, c.AddDisk, c.DestroyMachine = true, p.addDisk, p.destroyMachine
	c.Paged = true
	c.SetStatus = func(prefix, status string) {
		each(c, p.disks, func(d *photonDisk) bool { return strings.HasPrefix(d.Name, prefix) }, func(d *photonDisk) {
			if d.State = status; status == "" {
				d.State = map[bool]string{true: "ATTACHED", false: "DETACHED"}[len(d.VMs) > 0]
			}
		})
	}
	c.Disks = func(prefix string) int {
		return count(c, p.disks, func(d *photonDisk) bool { return strings.HasPrefix(d.Name, prefix) })
	}

	mux := http.NewServeMux()
	for pattern, handler := range map[string]func(*http.Request) (int, object){
		"POST /projects/{project}/disks": p.create, "GET /projects/{project}/disks": p.listDisks, "DELETE /disks/{id}": p.delete,
		"GET /disks/{id}": photonGet(p.disks, photonNoDisk), "GET /disks/{id}/tasks": p.listTasks,
		"GET /vms/{id}": photonGet(p.machines, photonNoMachine), "GET /tasks/{id}": photonGet(p.tasks, refusal{http.StatusNotFound, "TaskNotFound"}),
		"GET /projects/{project}/vms": p.listMachines, "POST /vms/{id}/attach_disk": p.attachDisk, "POST /vms/{id}/detach_disk": p.detachDisk,
	} {
		method, path, _ := strings.Cut(pattern, " ")
		mux.HandleFunc(method+" "+prefix+path, func(w http.ResponseWriter, r *http.Request) {
			status, body := p.route(r, handler)
			answer(w, status, body)
		})
	}
	mux.HandleFunc("POST /openidconnect/token", p.signIn)
	isCreate := func(r *http.Request, _ []byte) bool {
		return r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/disks")
	}
	c.serve(server, mux, isCreate, func() { renew() })
	return p
}

// The account that can sign in to Photon.
const (
	PhotonUser     = "kube@photon.example"
	PhotonPassword = "a&b=c d"
)

// signIn is Lightwave, as the SDK's lightwave/oidcclient.go calls it. The published server's
// AuthTokenHandler takes only a token for the resource server rs_esxcloud.
func (p *Photon) signIn(w http.ResponseWriter, r *http.Request) {
	resourceServer := map[string]string{"": "rs_esxcloud", "/v1": "rs_photon_platform"}[p.prefix]
	switch scopes := strings.Fields(r.PostFormValue("scope")); {
	case r.PostFormValue("grant_type") != "password" || r.PostFormValue("username") != PhotonUser || r.PostFormValue("password") != PhotonPassword:
		answer(w, http.StatusBadRequest, object{"error": "invalid_grant", "error_description": "incorrect username or password"})
	case !slices.Contains(scopes, "openid") || !slices.Contains(scopes, "at_groups") || !slices.Contains(scopes, resourceServer):
		answer(w, http.StatusOK, object{"access_token": "for-another-service", "token_type": "Bearer"})
	default:
		answer(w, http.StatusOK, object{"access_token": p.Secret, "token_type": "Bearer", "expires_in": 300})
	}
}

// route checks the token first, as AuthFilter does. Codes and their statuses are those of ErrorCode.
func (p *Photon) route(r *http.Request, handler func(*http.Request) (int, object)) (int, object) {
	switch project, link := r.PathValue("project"), r.FormValue("pageLink"); {
	case r.Header.Get("Authorization") != "Bearer "+p.Secret:
		return refusal{http.StatusUnauthorized, "InvalidAuthToken"}.photon()
	case project != "" && project != photonProject:
		return refusal{http.StatusNotFound, "ProjectNotFound"}.photon()
	case link != "" && p.pages[link] == nil:
		return refusal{http.StatusNotFound, "PageExpired"}.photon()
	case link != "":
		return http.StatusOK, p.pages[link]()
	}
	return handler(r)
}

func photonGet[Item any](items map[string]Item, missing refusal) func(*http.Request) (int, object) {
	return func(r *http.Request) (int, object) {
		item, found := items[r.PathValue("id")]
		if !found {
			return missing.photon()
		}
		return http.StatusOK, objectOf(item)
	}
}

// photonPage links to the next by route, which need not be the request's: see PaginationUtils.
func photonPage[Item any](p *Photon, route string, all map[string]Item, token string) object {
	ids, next := page(all, token)
	items := []Item{}
	for _, id := range ids {
		items = append(items, all[id])
	}
	if next == "" {
		return object{"items": items, "nextPageLink": nil}
	}
	link := rand.Text()
	p.pages[link] = func() object { return photonPage(p, route, all, next) }
	return object{"items": items, "nextPageLink": route + "?pageLink=" + link}
}

func (p *Photon) listDisks(r *http.Request) (int, object) {
	disks := maps.Clone(p.disks)
	maps.DeleteFunc(disks, func(_ string, d *photonDisk) bool { return r.FormValue("name") != "" && d.Name != r.FormValue("name") })
	return http.StatusOK, photonPage(p, r.URL.Path, disks, "")
}

func (p *Photon) listMachines(r *http.Request) (int, object) {
	return http.StatusOK, photonPage(p, r.URL.Path, maps.Clone(p.machines), "")
}

func (p *Photon) listTasks(r *http.Request) (int, object) {
	if p.disks[r.PathValue("id")] == nil {
		return photonNoDisk.photon()
	}
	tasks := maps.Clone(p.tasks)
	maps.DeleteFunc(tasks, func(_ string, t *photonTask) bool { return t.Entity["id"] != r.PathValue("id") })
	return http.StatusOK, photonPage(p, p.prefix+"/tasks", tasks, "")
}

// start queues a task on the first of the entities that it locks. step returns
// the code of its error, if it fails. A task that finds a lock taken has none,
// since TaskCommand takes its locks before any step.
func (p *Photon) start(operation string, step func() string, entities ...string) (int, object) {
	t := &photonTask{
		ID: host.NewFilesystemID(), Operation: operation, State: "QUEUED", Queued: time.Now().UnixMilli(),
		Entity: map[string]string{"id": entities[0]}, Steps: []object{{"errors": []object{}}},
	}
	p.tasks[t.ID] = t
	queued := objectOf(t)
	for _, id := range entities {
		if p.locked[id] {
			t.State = "ERROR"
			return http.StatusCreated, queued
		}
	}
	for _, id := range entities {
		p.locked[id] = true
	}
	t.State = "STARTED"
	p.later(func() {
		t.State = "COMPLETED"
		if code := step(); code != "" {
			_, cause := refusal{code: code}.photon()
			t.State, t.Steps[0]["errors"] = "ERROR", []object{cause}
		}
		for _, id := range entities {
			delete(p.locked, id)
		}
	})
	return http.StatusCreated, queued
}

// create checks the flavor and takes the quota at once, as DiskXenonBackend does. Then DiskCreateStepCmd
// gives the disk a datastore if it succeeds, ERROR if the host refuses, and no new state if the host is silent.
func (p *Photon) create(r *http.Request) (int, object) {
	spec, err := decodeStrictly[photonSpec](r.Body)
	total := spec.Capacity
	for _, d := range p.disks {
		total += d.Capacity
	}
	switch {
	case err != nil, !photonName.MatchString(spec.Name), spec.Kind != "persistent-disk", spec.Capacity < 1:
		return photonInvalid.photon()
	case spec.Flavor != "standard" && spec.Flavor != "fast":
		return refusal{http.StatusNotFound, "FlavorNotFound"}.photon()
	case total > photonQuota:
		return refusal{http.StatusBadRequest, "QuotaError"}.photon()
	}
	d := &photonDisk{photonSpec: spec, ID: host.NewFilesystemID(), State: "CREATING"}
	p.disks[d.ID] = d
	return p.start("CREATE_DISK", func() string {
		switch {
		case take(&p.silentHost):
			return "InternalError"
		case take(&p.faults.FailLate):
			d.State = "ERROR"
			return "InternalError"
		}
		p.place(d)
		return ""
	}, d.ID)
}

func (p *Photon) place(d *photonDisk) (file string) {
	d.State, d.Datastore, p.disks[d.ID] = "DETACHED", "datastore1", d
	return p.size(d.ID, d.Capacity*gibibyte)
}

// delete refuses an attached disk, as DiskXenonBackend does with checkOperationState.
func (p *Photon) delete(r *http.Request) (int, object) {
	d := p.disks[r.PathValue("id")]
	switch {
	case d == nil:
		return photonNoDisk.photon()
	case d.State == "ATTACHED":
		return photonState.photon()
	}
	return p.start("DELETE_DISK", func() string {
		p.destroy(d.ID)
		delete(p.disks, d.ID)
		return ""
	}, d.ID)
}

func (p *Photon) operate(r *http.Request, operation string, step func(photonMachine, *photonDisk) string) (int, object) {
	body, err := decodeStrictly[struct{ DiskID string }](r.Body)
	switch m, d := p.machines[r.PathValue("id")], p.disks[body.DiskID]; {
	case err != nil:
		return photonInvalid.photon()
	case m.ID == "":
		return photonNoMachine.photon()
	case d == nil:
		return photonNoDisk.photon()
	case operation == "ATTACH_DISK" && d.State != "DETACHED":
		return photonState.photon()
	default:
		return p.start(operation, func() string { return step(m, d) }, m.ID, d.ID)
	}
}

func (p *Photon) attachDisk(r *http.Request) (int, object) {
	return p.operate(r, "ATTACH_DISK", func(m photonMachine, d *photonDisk) string {
		if take(&p.faults.FailLate) {
			return "InternalError"
		}
		files := wwnPage(strings.ReplaceAll(d.ID, "-", ""))
		files["device/delete"] = ""
		p.attach(m.Name, d.ID, "", files)
		d.State, d.VMs = "ATTACHED", []string{m.ID}
		return ""
	})
}

func (p *Photon) detachDisk(r *http.Request) (int, object) {
	return p.operate(r, "DETACH_DISK", func(m photonMachine, d *photonDisk) string {
		if len(d.VMs) == 0 || d.VMs[0] != m.ID {
			return "InternalError"
		}
		p.unplug(d)
		return ""
	})
}

func (p *Photon) unplug(d *photonDisk) {
	p.detach(d.ID)
	d.State, d.VMs = "DETACHED", nil
}

func (p *Photon) addDisk(name string) (existing, file string) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	d := &photonDisk{photonSpec: photonSpec{Name: name, Kind: "persistent-disk", Flavor: "standard", Capacity: 1}, ID: host.NewFilesystemID()}
	return d.ID, p.place(d)
}

// destroyMachine detaches its disks first, as an operator must.
func (p *Photon) destroyMachine(name string) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, d := range p.disks {
		if len(d.VMs) > 0 && p.machines[d.VMs[0]].Name == name {
			p.unplug(d)
		}
	}
	maps.DeleteFunc(p.machines, func(_ string, m photonMachine) bool { return m.Name == name })
}

// SilenceHost makes the next creation fail and leave its disk CREATING, as when the host does not answer.
func (p *Photon) SilenceHost() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.silentHost = true
}

func (p *Photon) change(name string, op func(*photonDisk)) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, d := range p.disks {
		if d.Name == name {
			op(d)
		}
	}
}

// Inspect returns the flavor and the file of the disk with a name.
func (p *Photon) Inspect(name string) (flavor, file string) {
	p.change(name, func(d *photonDisk) { flavor, file = d.Flavor, p.file(d.ID) })
	return flavor, file
}

// Break puts a disk into ERROR, as when its host has lost sight of it.
func (p *Photon) Break(name string) { p.change(name, func(d *photonDisk) { d.State = "ERROR" }) }

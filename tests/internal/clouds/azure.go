package clouds

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const azureGroup = "/subscriptions/sub/resourceGroups/nodes/providers/Microsoft.Compute"

// azure follows the Disks and VirtualMachines APIs of Microsoft.Compute, as the
// SDK's generated clients have them, and Resource Manager's protocol for
// asynchronous operations. The SDK's own fake keeps no state.
type azure struct {
	*Cloud
	disks      map[string]*azureDisk
	operations map[string]string // the status, or an error's code
	busy       map[string]bool
}

type azureDisk struct {
	ID         string            `json:"id"`
	Name       string            `json:"name"`
	Location   string            `json:"location"`
	Zones      []string          `json:"zones,omitempty"`
	ManagedBy  string            `json:"managedBy,omitempty"`
	Tags       map[string]string `json:"tags,omitempty"`
	Properties struct {
		Size  int64  `json:"diskSizeGB,omitempty"`
		State string `json:"provisioningState"`
	} `json:"properties"`
	lun int
}

// NewAzure starts an Azure whose resource group "nodes" is in westeurope.
func NewAzure(t testing.TB, machines *Machines) *Cloud {
	c, server := listen(t, machines)
	a := &azure{Cloud: c, disks: map[string]*azureDisk{}, operations: map[string]string{}, busy: map[string]bool{}}
	c.Secret = rand.Text()
	c.Pool = fmt.Sprintf("backend: azuredisk\nsettings: {subscription: sub, resourceGroup: nodes, endpoint: '%[1]s', authority: '%[1]s', caFile: %s, credentialsFile: %s}\n",
		c.url, c.caFile, c.writeFile(t, "credentials", `{"tenantId": "tenant", "aadClientId": "client", "aadClientSecret": "`+c.Secret+`"}`))

	mux := http.NewServeMux()
	mux.HandleFunc("GET /tenant/v2.0/.well-known/openid-configuration", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, http.StatusOK, object{"issuer": c.url + "/tenant/v2.0", "authorization_endpoint": c.url + "/tenant/authorize", "token_endpoint": c.url + "/tenant/token"})
	})
	mux.HandleFunc("POST /tenant/token", a.token)
	for pattern, handler := range map[string]http.HandlerFunc{
		"GET /disks": a.list, "GET /disks/{disk}": a.get, "PUT /disks/{disk}": a.put, "PATCH /disks/{disk}": a.patch, "DELETE /disks/{disk}": a.delete,
		"GET /virtualMachines": a.listMachines, "GET /virtualMachines/{machine}": a.machine, "GET /operations/{operation}": a.operation,
		"POST /virtualMachines/{machine}/attachDetachDataDisks": a.attachDetach,
	} {
		mux.HandleFunc(strings.Replace(pattern, " ", " "+azureGroup, 1), func(w http.ResponseWriter, r *http.Request) {
			switch {
			case !c.accepts(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")):
				refuse(w, http.StatusUnauthorized, "ExpiredAuthenticationToken")
			case !r.URL.Query().Has("api-version"):
				refuse(w, http.StatusBadRequest, "MissingApiVersionParameter")
			default:
				handler(w, r)
			}
		})
	}
	c.Disks = func(prefix string) int {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		return len(slices.DeleteFunc(slices.Collect(maps.Keys(a.disks)), func(name string) bool { return !strings.HasPrefix(name, prefix) }))
	}
	c.AddDisk = func(name string) (string, string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		d := &azureDisk{ID: azureGroup + "/disks/" + name, Name: name, Location: "westeurope"}
		a.disks[name], d.Properties.Size, d.Properties.State = d, 1, "Succeeded"
		return name, a.size(name, gibibyte)
	}
	c.DestroyMachine = func(name string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(a.Zones, name)
		for _, d := range a.attachedTo(name) {
			a.detach(d.Name)
			d.ManagedBy = ""
		}
	}
	c.serve(server, mux, func(r *http.Request, _ []byte) bool { return r.Method == http.MethodPut }, c.forgetTokens)
	return c
}

func refuse(w http.ResponseWriter, status int, code string) {
	answer(w, status, object{"error": object{"code": code, "message": code}})
}

func (a *azure) token(w http.ResponseWriter, r *http.Request) {
	if r.FormValue("client_secret") != a.Secret {
		answer(w, http.StatusUnauthorized, object{"error": "invalid_client"})
		return
	}
	token, life := a.issueToken()
	answer(w, http.StatusOK, object{"access_token": token, "token_type": "Bearer", "expires_in": life})
}

// operate runs one operation at a time on a resource. effect returns a code if it fails.
func (a *azure) operate(w http.ResponseWriter, resource string, effect func() string) {
	id := rand.Text()
	a.busy[resource], a.operations[id] = true, "InProgress"
	a.later(func() { a.operations[id], a.busy[resource] = cmp.Or(effect(), "Succeeded"), false })
	url := a.url + azureGroup + "/operations/" + id + "?api-version=1"
	w.Header().Set("Azure-AsyncOperation", url)
	w.Header().Set("Location", url)
	w.Header().Set("Retry-After-Ms", "30")
	w.WriteHeader(http.StatusAccepted)
}

func (a *azure) operation(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Retry-After-Ms", "30")
	if status := a.operations[r.PathValue("operation")]; status == "InProgress" || status == "Succeeded" {
		answer(w, http.StatusOK, object{"status": status})
	} else {
		answer(w, http.StatusOK, object{"status": "Failed", "error": object{"code": status, "message": status}})
	}
}

func (a *azure) get(w http.ResponseWriter, r *http.Request) {
	if d := a.disks[r.PathValue("disk")]; d != nil {
		_ = json.NewEncoder(w).Encode(d)
	} else {
		refuse(w, http.StatusNotFound, "ResourceNotFound")
	}
}

func (a *azure) list(w http.ResponseWriter, r *http.Request) {
	names, next := page(a.disks, r.FormValue("skiptoken"))
	disks := []*azureDisk{}
	for _, name := range names {
		disks = append(disks, a.disks[name])
	}
	result := object{"value": disks}
	if next != "" {
		result["nextLink"] = a.url + r.URL.Path + "?api-version=1&skiptoken=" + next
	}
	answer(w, http.StatusOK, result)
}

// read returns nil, having refused the request, unless it is valid and the disk is idle.
func (a *azure) read(w http.ResponseWriter, r *http.Request) *azureDisk {
	d := new(azureDisk)
	tooLong := func(value string) bool { return len(value) > 256 }
	switch {
	case json.NewDecoder(r.Body).Decode(d) != nil, len(d.Tags) > 50, slices.ContainsFunc(slices.Collect(maps.Values(d.Tags)), tooLong):
		refuse(w, http.StatusBadRequest, "InvalidParameter")
	case a.busy[r.PathValue("disk")]:
		refuse(w, http.StatusConflict, "OperationPreempted")
	default:
		return d
	}
	return nil
}

func (a *azure) put(w http.ResponseWriter, r *http.Request) {
	d, name := a.read(w, r), r.PathValue("disk")
	if d == nil {
		return
	}
	if d.Location != "westeurope" || d.Properties.Size < 1 {
		refuse(w, http.StatusBadRequest, "InvalidParameter")
		return
	}
	d.ID, d.Name, d.Properties.State = r.URL.Path, name, "Updating"
	a.disks[name] = d
	a.operate(w, name, func() string {
		if take(&a.faults.FailLate) {
			d.Properties.State = "Failed"
			return "InternalDiskManagementError"
		}
		a.size(name, d.Properties.Size*gibibyte)
		d.Properties.State = "Succeeded"
		return ""
	})
}

func (a *azure) patch(w http.ResponseWriter, r *http.Request) {
	switch update, d := a.read(w, r), a.disks[r.PathValue("disk")]; {
	case update == nil:
	case d == nil:
		refuse(w, http.StatusNotFound, "ResourceNotFound")
	case update.Properties.Size != 0 && update.Properties.Size < d.Properties.Size:
		refuse(w, http.StatusBadRequest, "BadRequest")
	default:
		a.operate(w, d.Name, func() string {
			if update.Tags != nil {
				d.Tags = update.Tags
			}
			d.Properties.Size = max(d.Properties.Size, update.Properties.Size)
			a.size(d.Name, d.Properties.Size*gibibyte)
			return ""
		})
	}
}

func (a *azure) delete(w http.ResponseWriter, r *http.Request) {
	switch d := a.disks[r.PathValue("disk")]; {
	case d == nil:
		w.WriteHeader(http.StatusNoContent)
	case d.ManagedBy != "":
		refuse(w, http.StatusConflict, "OperationNotAllowed")
	default:
		d.Properties.State = "Deleting"
		a.operate(w, d.Name, func() string { delete(a.disks, d.Name); a.destroy(d.Name); return "" })
	}
}

func (a *azure) attachedTo(machine string) []*azureDisk {
	return slices.DeleteFunc(slices.Collect(maps.Values(a.disks)), func(d *azureDisk) bool { return path.Base(d.ManagedBy) != machine })
}

func (a *azure) listMachines(w http.ResponseWriter, _ *http.Request) {
	answer(w, http.StatusOK, object{"value": []object{{"location": "westeurope"}}})
}

func (a *azure) machine(w http.ResponseWriter, r *http.Request) {
	if a.Zones[r.PathValue("machine")] == "" {
		refuse(w, http.StatusNotFound, "ResourceNotFound")
		return
	}
	disks := []object{}
	for _, d := range a.attachedTo(r.PathValue("machine")) {
		// The service does not keep the case of ids.
		disks = append(disks, object{"lun": d.lun, "managedDisk": object{"id": strings.Replace(d.ID, "nodes", "NODES", 1)}})
	}
	answer(w, http.StatusOK, object{"properties": object{"storageProfile": object{"dataDisks": disks}}})
}

func (a *azure) attachDetach(w http.ResponseWriter, r *http.Request) {
	type change struct {
		DiskID string
		Lun    *int
	}
	var request struct{ DataDisksToAttach, DataDisksToDetach []change }
	_ = json.NewDecoder(r.Body).Decode(&request)
	changes, machine := slices.Concat(request.DataDisksToAttach, request.DataDisksToDetach), r.PathValue("machine")
	switch {
	case a.Zones[machine] == "", len(changes) != 1, a.disks[path.Base(changes[0].DiskID)] == nil:
		refuse(w, http.StatusNotFound, "ResourceNotFound")
	case a.busy[machine]:
		refuse(w, http.StatusConflict, "OperationPreempted")
	case request.DataDisksToAttach != nil:
		a.operate(w, machine, func() string { return a.attachDisk(machine, a.disks[path.Base(changes[0].DiskID)], changes[0].Lun) })
	default:
		d := a.disks[path.Base(changes[0].DiskID)]
		a.operate(w, machine, func() string {
			if path.Base(d.ManagedBy) != machine {
				return "BadRequest"
			}
			a.detach(d.Name)
			d.ManagedBy = ""
			return ""
		})
	}
}

func (a *azure) attachDisk(machine string, d *azureDisk, wanted *int) (failure string) {
	taken := func(lun int) bool {
		return slices.ContainsFunc(a.attachedTo(machine), func(other *azureDisk) bool { return other.lun == lun })
	}
	switch {
	case take(&a.faults.FailLate):
		return "InternalExecutionError"
	case d.ManagedBy != "", len(d.Zones) > 0 && d.Zones[0] != a.Zones[machine], wanted != nil && taken(*wanted):
		return "OperationNotAllowed"
	}
	lun := 0
	for taken(lun) {
		lun++
	}
	d.lun, d.ManagedBy = *cmp.Or(wanted, &lun), azureGroup+"/virtualMachines/"+machine
	a.attach(machine, d.Name, "f8b3781b-1e82-4818-a1c3-63d806ec15bb/host1/target1:0:0/1:0:0:"+strconv.Itoa(d.lun), nil)
	return ""
}

package clouds

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
)

const azureGroup = "/subscriptions/sub/resourceGroups/nodes/providers/Microsoft.Compute"

// Azure follows the Disks and VirtualMachines APIs of Microsoft.Compute, as the SDK's generated
// clients have them, and the protocol of azcore's poller for asynchronous operations. The SDK's own fake keeps no
// state. A comment names any other source. "The CSI driver" is kubernetes-sigs/azuredisk-csi-driver.
type Azure struct {
	*Cloud

	// Controller is the SCSI controller on which disks appear. It starts as the first
	// of the three that udev/80-azure-disk.rules of Azure/azure-vm-utils has for data disks.
	Controller string

	disks      map[string]*AzureDisk
	operations map[string]string // the status, or an error's code
	busy       map[string]bool
}

// AzureDisk is a disk as the API shows it, and how it is attached.
type AzureDisk struct {
	ID                string            `json:"id"`
	Name              string            `json:"name"`
	Location          string            `json:"location"`
	Zones             []string          `json:"zones,omitempty"`
	ManagedBy         string            `json:"managedBy,omitempty"`
	ManagedByExtended []string          `json:"managedByExtended,omitempty"`
	Tags              map[string]string `json:"tags,omitempty"`
	SKU               struct {
		Name string `json:"name"`
	} `json:"sku"`
	Properties struct {
		Size       int64  `json:"diskSizeGB,omitempty"`
		State      string `json:"provisioningState"`
		DiskState  string `json:"diskState"`
		IOPS       int64  `json:"diskIOPSReadWrite,omitempty"`
		MBps       int64  `json:"diskMBpsReadWrite,omitempty"`
		Encryption struct {
			Set  string `json:"diskEncryptionSetId,omitempty"`
			Type string `json:"type,omitempty"`
		} `json:"encryption"`
	} `json:"properties"`

	Caching      string `json:"-"`
	lun          int
	toBeDetached bool

	// status, if set, is reported in place of the true diskState.
	status string
}

// shown gives the disk its diskState, with the meanings of the SDK's DiskState.
func (d *AzureDisk) shown() *AzureDisk {
	d.Properties.DiskState = cmp.Or(d.status, map[bool]string{true: "Unattached", false: "Attached"}[d.ManagedBy == ""])
	return d
}

func (d *AzureDisk) isTunable() bool {
	return d.SKU.Name == "UltraSSD_LRS" || d.SKU.Name == "PremiumV2_LRS"
}

func azureNamed(prefix string) func(*AzureDisk) bool {
	return func(d *AzureDisk) bool { return strings.HasPrefix(d.Name, prefix) }
}

// NewAzure starts an Azure whose resource group "nodes" is in westeurope.
func NewAzure(t testing.TB, machines *Machines) *Azure {
	c, server := listen(t, machines)
	a := &Azure{Cloud: c, Controller: "f8b3781b-1e82-4818-a1c3-63d806ec15bb", disks: map[string]*AzureDisk{}, operations: map[string]string{}, busy: map[string]bool{}}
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
	c.Paged, c.FailsChanges, c.BlockedStatus = true, true, "ActiveSAS"
	c.Disks = func(prefix string) int { return count(c, a.disks, azureNamed(prefix)) }
	c.SetStatus = func(prefix, status string) {
		each(c, a.disks, azureNamed(prefix), func(d *AzureDisk) { d.status = status })
	}
	// This detach has failed, and so lasts until it is asked for again: see the text of AttachDiskWhileBeingDetached
	// in kubernetes/kubernetes issue 78657. The machine lists the disk meanwhile, as the CSI driver's GetDiskLun expects.
	c.BeginDetach = func(prefix string) {
		each(c, a.disks, azureNamed(prefix), func(d *AzureDisk) { d.toBeDetached = true })
	}
	c.Share = func(prefix, machine string) {
		each(c, a.disks, azureNamed(prefix), func(d *AzureDisk) { d.ManagedByExtended = []string{d.ManagedBy, machineID(machine)} })
	}
	c.AddDisk = func(name string) (string, string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		d := &AzureDisk{ID: azureGroup + "/disks/" + name, Name: name, Location: "westeurope", Zones: []string{"1"}}
		a.disks[name], d.Properties.Size, d.Properties.State = d, 1, "Succeeded"
		return name, a.size(name, gibibyte)
	}
	c.DestroyMachine = func(name string) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(a.Zones, name)
		for _, d := range a.attachedTo(name) {
			a.release(d, name) // its deleteOption is Detach
		}
	}
	c.serve(server, mux, func(r *http.Request, _ []byte) bool { return r.Method == http.MethodPut }, c.forgetTokens)
	return a
}

// Inspect returns the disk whose name starts with prefix.
func (a *Azure) Inspect(prefix string) (found AzureDisk) {
	each(a.Cloud, a.disks, azureNamed(prefix), func(d *AzureDisk) { found = *d })
	return found
}

// LoseMachine deletes a machine, but leaves its disks referring to it. The CSI driver's DetachDisk handles that case.
func (a *Azure) LoseMachine(name string) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	delete(a.Zones, name)
	for _, d := range a.attachedTo(name) {
		a.detach(d.Name)
	}
}

func refuse(w http.ResponseWriter, status int, code string) {
	answer(w, status, object{"error": object{"code": code, "message": code}})
}

// token follows the client credentials grant of RFC 6749.
func (a *Azure) token(w http.ResponseWriter, r *http.Request) {
	if r.FormValue("client_secret") != a.Secret {
		answer(w, http.StatusUnauthorized, object{"error": "invalid_client"})
		return
	}
	token, life := a.issueToken()
	answer(w, http.StatusOK, object{"access_token": token, "token_type": "Bearer", "expires_in": life})
}

// operate runs one operation at a time on a resource. effect returns a code if it fails.
func (a *Azure) operate(w http.ResponseWriter, resource string, effect func() string) {
	id := rand.Text()
	a.busy[resource], a.operations[id] = true, "InProgress"
	a.later(func() { a.operations[id], a.busy[resource] = cmp.Or(effect(), "Succeeded"), false })
	url := a.url + azureGroup + "/operations/" + id + "?api-version=1"
	w.Header().Set("Azure-AsyncOperation", url)
	w.Header().Set("Location", url)
	w.Header().Set("Retry-After-Ms", "30")
	w.WriteHeader(http.StatusAccepted)
}

// change is operate for what Faults.FailChange strikes.
func (a *Azure) change(w http.ResponseWriter, resource string, effect func() string) {
	if take(&a.faults.FailChange) {
		effect = func() string { return "InternalExecutionError" }
	}
	a.operate(w, resource, effect)
}

func (a *Azure) operation(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Retry-After-Ms", "30")
	if status := a.operations[r.PathValue("operation")]; status == "InProgress" || status == "Succeeded" {
		answer(w, http.StatusOK, object{"status": status})
	} else {
		answer(w, http.StatusOK, object{"status": "Failed", "error": object{"code": status, "message": status}})
	}
}

func (a *Azure) get(w http.ResponseWriter, r *http.Request) {
	if d := a.disks[r.PathValue("disk")]; d != nil {
		_ = json.NewEncoder(w).Encode(d.shown())
	} else {
		refuse(w, http.StatusNotFound, "ResourceNotFound")
	}
}

func (a *Azure) list(w http.ResponseWriter, r *http.Request) {
	names, next := page(a.disks, r.FormValue("skiptoken"))
	disks := []*AzureDisk{}
	for _, name := range names {
		disks = append(disks, a.disks[name].shown())
	}
	a.answerPage(w, r, object{"value": disks}, next)
}

func (a *Azure) answerPage(w http.ResponseWriter, r *http.Request, result object, next string) {
	if next != "" {
		result["nextLink"] = a.url + r.URL.Path + "?api-version=1&skiptoken=" + next
	}
	answer(w, http.StatusOK, result)
}

// read returns nil, having refused the request, unless it is valid and the disk is idle. OperationPreempted
// is what the CSI driver repeats an update for. Which of two operations gets it is our choice.
func (a *Azure) read(w http.ResponseWriter, r *http.Request) *AzureDisk {
	d := new(AzureDisk)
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

func (a *Azure) put(w http.ResponseWriter, r *http.Request) {
	d, name := a.read(w, r), r.PathValue("disk")
	if d == nil {
		return
	}
	if d.Location != "westeurope" || d.Properties.Size < 1 || d.Properties.IOPS+d.Properties.MBps > 0 && !d.isTunable() {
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

// patch refuses a growth with the codes of Microsoft's "Troubleshoot Azure disk resize failures".
func (a *Azure) patch(w http.ResponseWriter, r *http.Request) {
	switch update, d := a.read(w, r), a.disks[r.PathValue("disk")]; {
	case update == nil:
	case d == nil:
		refuse(w, http.StatusNotFound, "ResourceNotFound")
	case update.Properties.Size != 0 && update.Properties.Size < d.Properties.Size:
		refuse(w, http.StatusBadRequest, "InvalidResizeWithName")
	case update.Properties.Size == 0:
		a.operate(w, d.Name, func() string { d.Tags = update.Tags; return "" })
	case d.status == "ActiveSAS":
		refuse(w, http.StatusConflict, "ChangeDiskSizeWhileActiveSasNotAllowed")
	case d.ManagedBy != "" && !d.isTunable() && d.Properties.Size <= 4096 && update.Properties.Size > 4096:
		refuse(w, http.StatusConflict, "InvalidResizeForLargeDisks")
	default:
		a.change(w, d.Name, func() string {
			d.Properties.Size = update.Properties.Size
			a.size(d.Name, d.Properties.Size*gibibyte)
			return ""
		})
	}
}

func (a *Azure) delete(w http.ResponseWriter, r *http.Request) {
	switch d := a.disks[r.PathValue("disk")]; {
	case d == nil:
		w.WriteHeader(http.StatusNoContent)
	case d.shown().Properties.DiskState != "Unattached":
		refuse(w, http.StatusConflict, "OperationNotAllowed")
	default:
		if !a.faults.FailChange {
			d.Properties.State = "Deleting"
		}
		a.change(w, d.Name, func() string { delete(a.disks, d.Name); a.destroy(d.Name); return "" })
	}
}

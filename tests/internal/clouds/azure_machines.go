package clouds

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
)

// NoZone is the zone of a machine that is in none.
const NoZone = "none"

func machineID(name string) string { return azureGroup + "/virtualMachines/" + name }

func (d *AzureDisk) isOn(machine string) bool {
	return d.ManagedBy == machineID(machine) || slices.Contains(d.ManagedByExtended, machineID(machine))
}

func (a *Azure) attachedTo(machine string) []*AzureDisk {
	return slices.DeleteFunc(slices.Collect(maps.Values(a.disks)), func(d *AzureDisk) bool { return !d.isOn(machine) })
}

func (a *Azure) zonesOf(machine string) []string {
	if a.Zones[machine] == NoZone {
		return nil
	}
	return []string{a.Zones[machine]}
}

func (a *Azure) listMachines(w http.ResponseWriter, r *http.Request) {
	names, next := page(a.Zones, r.FormValue("skiptoken"))
	machines := []object{}
	for _, name := range names {
		machines = append(machines, object{"location": "westeurope", "zones": a.zonesOf(name)})
	}
	a.answerPage(w, r, object{"value": machines}, next)
}

func (a *Azure) machine(w http.ResponseWriter, r *http.Request) {
	if a.Zones[r.PathValue("machine")] == "" {
		refuse(w, http.StatusNotFound, "ResourceNotFound")
		return
	}
	disks := []object{}
	for _, d := range a.attachedTo(r.PathValue("machine")) {
		// The service does not keep the case of ids, which is why the CSI driver's GetDiskLun ignores it.
		disks = append(disks, object{"lun": d.lun, "toBeDetached": d.toBeDetached, "managedDisk": object{"id": strings.Replace(d.ID, "nodes", "NODES", 1)}})
	}
	answer(w, http.StatusOK, object{"properties": object{"storageProfile": object{"dataDisks": disks}}})
}

// azureAttachment has the fields of DataDisksToAttach and DataDisksToDetach.
type azureAttachment struct {
	DiskID, Caching   string
	Lun               *int
	DiskEncryptionSet struct{ ID string }
}

func (a *Azure) attachDetach(w http.ResponseWriter, r *http.Request) {
	var request struct{ DataDisksToAttach, DataDisksToDetach []azureAttachment }
	_ = json.NewDecoder(r.Body).Decode(&request)
	changes, machine := slices.Concat(request.DataDisksToAttach, request.DataDisksToDetach), r.PathValue("machine")
	if a.Zones[machine] == "" || len(changes) != 1 || a.disks[path.Base(changes[0].DiskID)] == nil {
		refuse(w, http.StatusNotFound, "ResourceNotFound")
		return
	}
	switch d := a.disks[path.Base(changes[0].DiskID)]; {
	case a.busy[machine]:
		refuse(w, http.StatusConflict, "OperationPreempted")
	case request.DataDisksToAttach == nil:
		a.change(w, machine, func() string {
			if !d.isOn(machine) {
				return "BadRequest"
			}
			a.release(d, machine)
			return ""
		})
	case d.toBeDetached:
		refuse(w, http.StatusConflict, "AttachDiskWhileBeingDetached")
	case !strings.HasSuffix(d.SKU.Name, "_ZRS") && !slices.Equal(d.Zones, a.zonesOf(machine)):
		// A disk in no zone does not fit a machine in one either: see azure_provision.go of the in-tree plugin.
		refuse(w, http.StatusBadRequest, "BadRequest")
	default:
		a.operate(w, machine, func() string { return a.attachDisk(machine, d, changes[0]) })
	}
}

// attachDisk refuses what the CSI driver's AttachDisk avoids: a diskState other than
// Unattached, caching for a disk of 4 TiB or for Premium SSD v2, and leaving out the disk's encryption set.
func (a *Azure) attachDisk(machine string, d *AzureDisk, request azureAttachment) (failure string) {
	taken := func(lun int) bool {
		return slices.ContainsFunc(a.attachedTo(machine), func(other *AzureDisk) bool { return other.lun == lun })
	}
	switch {
	case take(&a.faults.FailLate):
		return "InternalExecutionError"
	case d.shown().Properties.DiskState != "Unattached", request.Lun != nil && taken(*request.Lun),
		request.Caching != "None" && (d.Properties.Size >= 4096 || d.isTunable()), request.DiskEncryptionSet.ID != d.Properties.Encryption.Set:
		return "OperationNotAllowed"
	}
	lun := 0
	for taken(lun) {
		lun++
	}
	d.lun, d.ManagedBy, d.Caching = *cmp.Or(request.Lun, &lun), machineID(machine), request.Caching
	a.attach(machine, d.Name, a.Controller+"/host1/target1:0:0/1:0:0:"+strconv.Itoa(d.lun), map[string]string{"device/delete": ""})
	return ""
}

// release takes the device away with the first holder, since only that one has it.
func (a *Azure) release(d *AzureDisk, machine string) {
	if d.ManagedByExtended, d.toBeDetached = nil, false; d.ManagedBy == machineID(machine) {
		a.detach(d.Name)
		d.ManagedBy = ""
	}
}

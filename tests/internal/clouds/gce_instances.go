package clouds

import (
	"cmp"
	"maps"
	"net/http"
	"path"
	"regexp"
	"slices"
)

func (g *GCE) listInstances(r *http.Request, _ gceRequest) (any, *gceError) {
	names, next := page(g.Zones, r.FormValue("pageToken"))
	items := object{"zones/" + GCEZone + "empty": object{"warning": object{"code": "NO_RESULTS_ON_PAGE"}}}
	for _, name := range names {
		items["zones/"+GCEZone+g.Zones[name]] = object{"instances": []object{{"name": name}}}
	}
	return object{"items": items, "nextPageToken": next}, nil
}

func (g *GCE) attachedTo(instance string) map[string]*gceDisk {
	disks := maps.Clone(g.disks)
	maps.DeleteFunc(disks, func(_ string, d *gceDisk) bool { return !slices.Contains(d.Users, "instances/"+instance) })
	return disks
}

func (g *GCE) hasInstance(r *http.Request) bool {
	return GCEZone+g.Zones[r.PathValue("instance")] == r.PathValue("zone")
}

func (g *GCE) instance(r *http.Request, _ gceRequest) (any, *gceError) {
	if !g.hasInstance(r) {
		return nil, gceNotFound
	}
	disks := []object{{"source": "disks/boot", "deviceName": "persistent-disk-0"}}
	for _, d := range g.attachedTo(r.PathValue("instance")) {
		disks = append(disks, object{"source": g.url + "/compute/v1/projects/shop-1234/" + d.Zone + "/disks/" + d.Name, "deviceName": d.deviceName})
	}
	return object{"disks": disks, "machineType": "zones/" + r.PathValue("zone") + "/machineTypes/" + g.machineType(r)}, nil
}

func (g *GCE) machineType(r *http.Request) string {
	return cmp.Or(g.machineTypes[r.PathValue("instance")], "n2-standard-2")
}

// gceMisfit matches "MACHINE DISK" for the pairs of types that users have reported Google to refuse, in attachDisk's words.
var gceMisfit = regexp.MustCompile(`^((n4|c4|c4a)-.* pd-.*|(c3|c3d)-.* pd-standard|e2-.* hyperdisk-balanced)$`)

func (g *GCE) attachDisk(r *http.Request, request gceRequest) (any, *gceError) {
	id, instance := r.PathValue("zone")+"/"+path.Base(request.Source), r.PathValue("instance")
	switch d, failure := g.idle(id); {
	case !g.hasInstance(r):
		return nil, gceNotFound
	case failure != nil:
		return nil, failure
	case gceMisfit.MatchString(g.machineType(r) + " " + path.Base(d.Type)):
		return nil, &gceError{http.StatusBadRequest, "badRequest", path.Base(d.Type) + " disk type cannot be used by " + g.machineType(r) + " machine type."}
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
			// The page is the one that scsiPattern of the CSI driver's device-utils.go matches.
			g.attach(instance, id, "", page83(2, 1, "Google  PersistentDisk  "+d.deviceName))
			return ""
		})
	}
}

func (g *GCE) detachDisk(r *http.Request, _ gceRequest) (any, *gceError) {
	instance := r.PathValue("instance")
	if !g.hasInstance(r) {
		return nil, gceNotFound
	}
	if g.busy[instance] {
		return nil, gceNotReady
	}
	for _, d := range g.attachedTo(instance) {
		if d.deviceName == r.FormValue("deviceName") {
			return g.change(r, instance, func() { g.release(d, instance) })
		}
	}
	return nil, gceInvalid
}

// release takes the device away with the first user, since only that one has it.
func (g *GCE) release(d *gceDisk, instance string) {
	i := slices.Index(d.Users, "instances/"+instance)
	if d.Users = slices.Delete(d.Users, i, i+1); i == 0 {
		g.detach(d.id())
	}
}

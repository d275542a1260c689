package clouds

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"path"
	"strings"
)

// idle returns a disk that nothing is being done to.
func (g *GCE) idle(id string) (*gceDisk, *gceError) {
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

// leastPerformance has the limits that GetMinIopsThroughput of the CSI driver applies.
func leastPerformance(diskType string, gib int64) (iops, throughput int64) {
	switch path.Base(diskType) {
	case "hyperdisk-balanced":
		return min(500*gib, 3000), 0
	case "hyperdisk-extreme":
		return 2 * gib, 0
	case "hyperdisk-ml":
		return 0, 12 * gib / 100
	case "hyperdisk-throughput":
		return 0, 10 * gib / 1024
	}
	return 0, 0
}

// insert leaves a disk FAILED if its creation fails, as Disk.status says.
func (g *GCE) insert(r *http.Request, request gceRequest) (any, *gceError) {
	d, id := request.gceDisk, diskID(r)+request.Name
	if g.disks[id] != nil {
		return nil, gceExists
	}
	if !validLabels(d.Labels) || d.Size < 1 || !strings.Contains(request.Type, "zones/"+r.PathValue("zone")+"/diskTypes/") {
		return nil, gceInvalid
	}
	// The words are Google's, from the CSI driver's issue 2038.
	if path.Base(d.Type) == "hyperdisk-balanced" && d.Size < 4 {
		return nil, &gceError{http.StatusBadRequest, "invalid", "Disk size cannot be smaller than 4 GB for disk type hyperdisk-balanced."}
	}
	d.IOPS, d.Throughput = leastPerformance(d.Type, d.Size)
	d.Zone, d.Status, d.Fingerprint = "zones/"+r.PathValue("zone"), "CREATING", rand.Text()
	if !g.throttleLate {
		g.disks[id] = &d
	}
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

func (g *GCE) get(r *http.Request, _ gceRequest) (any, *gceError) {
	if d := g.disks[diskID(r)]; d != nil {
		return d, nil
	}
	return nil, gceNotFound
}

func (g *GCE) delete(r *http.Request, _ gceRequest) (any, *gceError) {
	d, failure := g.idle(diskID(r))
	if failure != nil {
		return nil, failure
	}
	if len(d.Users) > 0 {
		return nil, gceInUse
	}
	if !g.faults.FailChange {
		d.Status = "DELETING"
	}
	return g.change(r, d.id(), func() { delete(g.disks, d.id()); g.destroy(d.id()) })
}

// resize leaves the performance as it is, which is why the CSI driver's resizeZonalDisk has to use update.
func (g *GCE) resize(r *http.Request, request gceRequest) (any, *gceError) {
	return g.alter(r, func(d *gceDisk) { d.Size = request.Size })
}

// update changes only the fields that paths names.
func (g *GCE) update(r *http.Request, request gceRequest) (any, *gceError) {
	return g.alter(r, func(d *gceDisk) {
		for _, field := range r.URL.Query()["paths"] {
			switch field {
			case "sizeGb":
				d.Size = request.Size
			case "provisionedIops":
				d.IOPS = request.IOPS
			case "provisionedThroughput":
				d.Throughput = request.Throughput
			}
		}
	})
}

func (g *GCE) alter(r *http.Request, edit func(*gceDisk)) (any, *gceError) {
	d, failure := g.idle(diskID(r))
	if failure != nil {
		return nil, failure
	}
	wanted := *d
	edit(&wanted)
	if iops, throughput := leastPerformance(d.Type, wanted.Size); wanted.Size <= d.Size || wanted.IOPS < iops || wanted.Throughput < throughput {
		return nil, gceInvalid
	}
	return g.change(r, d.id(), func() {
		d.Size, d.IOPS, d.Throughput = wanted.Size, wanted.IOPS, wanted.Throughput
		g.size(d.id(), d.Size*gibibyte)
	})
}

func (g *GCE) setLabels(r *http.Request, request gceRequest) (any, *gceError) {
	switch d, failure := g.idle(diskID(r)); {
	case failure != nil:
		return nil, failure
	case request.Fingerprint != d.Fingerprint:
		return nil, &gceError{status: http.StatusPreconditionFailed, reason: "conditionNotMet"}
	case !validLabels(request.Labels):
		return nil, gceInvalid
	default:
		return g.operate(r, diskID(r), func() string { d.Labels, d.Fingerprint = request.Labels, rand.Text(); return "" })
	}
}

// listDisks filters each page, and so gives empty ones: see the warning NO_RESULTS_ON_PAGE. It succeeds
// without a zone that is down, as every aggregated list does by the notes of google-cloud-compute 1.55.0.
func (g *GCE) listDisks(r *http.Request, _ gceRequest) (any, *gceError) {
	ids, next := page(g.disks, r.FormValue("pageToken"))
	disks := map[string][]*gceDisk{}
	for _, id := range ids {
		if d, filter := g.disks[id], r.FormValue("filter"); filter == "" || filter == fmt.Sprintf("name = %q", d.Name) {
			disks[d.Zone] = append(disks[d.Zone], d)
		}
	}
	items := object{}
	for zone, found := range disks {
		items[zone] = object{"disks": found}
	}
	result := object{"items": items, "nextPageToken": next}
	if zone := "zones/" + g.unreachable; g.unreachable != "" {
		items[zone], result["unreachables"] = object{"warning": object{"code": "UNREACHABLE"}}, []string{zone}
	}
	return result, nil
}

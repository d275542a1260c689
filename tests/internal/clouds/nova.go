package clouds

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Nova is simulated after openstack/nova, whose files the comments name. It attaches
// through Cinder's own API, and so under Cinder's own rules.

const (
	// Namesake is a server that is not one of the machines.
	Namesake = "node1-namesake"

	// luksHeader is taken out of an encrypted volume (cinder-specs, "Sizing encrypted volumes").
	luksHeader = 2 << 20

	shelved = "shelved_offloaded"
)

// Server is the state of a Nova server. The zero value is a healthy server on KVM.
type Server struct {
	// VMState is "active" if empty.
	VMState string

	Locked, HostDown, Full, OnESXi bool

	// Rebooting is how many more requests find it in the middle of that task.
	Rebooting int
}

type novaServer struct {
	Server
	id, name    string
	attachments map[string]string // Cinder's ids for them, by volume
}

func (o *OpenStack) serverNamed(name string) *novaServer {
	for _, s := range o.servers {
		if s.name == name {
			return s
		}
	}
	require.FailNow(o.t, "no server is named "+name)
	return nil
}

// SetServer replaces a server's condition, and returns the one that it had.
func (o *OpenStack) SetServer(name string, condition Server) (was Server) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	s := o.serverNamed(name)
	was, s.Server = s.Server, condition
	return was
}

// Shelve swaps each of a server's attachments for a reservation (compute/manager.py, _terminate_volume_connections).
func (o *OpenStack) Shelve(name string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	s := o.serverNamed(name)
	s.VMState = shelved
	for volume, old := range s.attachments {
		require.NoError(o.t, o.reserve(s, volume))
		require.NoError(o.t, o.ask(http.MethodDelete, "/attachments/"+old, nil, nil))
		o.detach(volume)
	}
}

// AttachToNamesake attaches a volume without going through Stowage.
func (o *OpenStack) AttachToNamesake(prefix string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	s, v := o.serverNamed(Namesake), o.Volume(prefix)
	require.NoError(o.t, o.reserve(s, v.ID))
	o.complete(s, v.ID)
}

// destroyServer leaves its attachments in Cinder, as Nova does if it fails to
// remove them (compute/api.py, _local_cleanup_bdm_volumes).
func (o *OpenStack) destroyServer(name string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	s := o.serverNamed(name)
	for volume := range s.attachments {
		o.detach(volume)
	}
	delete(o.servers, s.id)
}

// view has the status that api/openstack/common.py gives these states.
func (s *novaServer) view() object {
	return object{"id": s.id, "name": s.name, "status": strings.ToUpper(cmp.Or(s.VMState, "active"))}
}

// listServers does not apply the filter, which is a pattern that may match more than was meant (the API reference).
func (o *OpenStack) listServers(w http.ResponseWriter, r *http.Request) {
	ids, next := page(o.servers, r.FormValue("marker"))
	result := object{}
	var found []object
	for _, id := range ids {
		found = append(found, o.servers[id].view())
	}
	if result["servers"] = found; next != "" {
		result["servers_links"] = []object{{"rel": "next", "href": o.url + r.URL.Path + "?marker=" + next}}
	}
	answer(w, http.StatusOK, result)
}

func (o *OpenStack) server(w http.ResponseWriter, r *http.Request) {
	answer(w, http.StatusOK, object{"server": o.servers[r.PathValue("server")].view()})
}

// novaFault has the form of api/openstack/wsgi.py. The messages are those of exception.py.
func novaFault(w http.ResponseWriter, status int, message string) {
	name := map[int]string{400: "badRequest", 403: "forbidden", 404: "itemNotFound", 409: "conflictingRequest"}[status]
	answer(w, status, object{name: object{"code": status, "message": message}})
}

// novaMinor is the 60 of version 2.60. With no header, the version is 2.1 (api/openstack/wsgi.py).
func novaMinor(r *http.Request) int {
	minor, _ := strconv.Atoi(strings.TrimPrefix(r.Header.Get("X-OpenStack-Nova-API-Version"), "2."))
	return max(minor, 1)
}

// conflict is why Nova answers 409, if it does (api/openstack/compute/volume_attachments.py,
// and the checks before attach_volume and detach_volume in compute/api.py).
func (s *novaServer) conflict(r *http.Request, action string) string {
	while := fmt.Sprintf("Cannot '%s' instance %s while it is in ", action, s.id)
	switch {
	case s.VMState == shelved && novaMinor(r) < 20, s.VMState == "error":
		return while + "vm_state " + s.VMState
	case s.Locked:
		return "Instance " + s.id + " is locked"
	case s.Rebooting > 0:
		s.Rebooting--
		return while + "task_state rebooting"
	case s.HostDown && action == "detach_volume":
		return "Service is unavailable at this time."
	}
	return ""
}

// reserve is how an attachment begins (compute/utils.py, check_attach_and_reserve_volume).
func (o *OpenStack) reserve(s *novaServer, volume string) error {
	var result struct{ Attachment struct{ ID string } }
	err := o.ask(http.MethodPost, "/attachments", object{"attachment": object{"volume_uuid": volume, "instance_uuid": s.id}}, &result)
	if err == nil {
		s.attachments[volume] = result.Attachment.ID
	}
	return err
}

func (o *OpenStack) complete(s *novaServer, volume string) {
	assert.NoError(o.t, o.ask(http.MethodPost, "/attachments/"+s.attachments[volume]+"/action", object{"os-complete": nil}, nil))
}

func (o *OpenStack) release(s *novaServer, volume string) {
	assert.NoError(o.t, o.ask(http.MethodDelete, "/attachments/"+s.attachments[volume], nil, nil))
	delete(s.attachments, volume)
}

// attachVolume refuses as create does in api/openstack/compute/volume_attachments.py.
func (o *OpenStack) attachVolume(w http.ResponseWriter, r *http.Request) {
	var request struct{ VolumeAttachment struct{ VolumeID string } }
	_ = json.NewDecoder(r.Body).Decode(&request)
	v, s := o.volume(request.VolumeAttachment.VolumeID), o.servers[r.PathValue("server")]
	switch conflict := s.conflict(r, "attach_volume"); {
	case conflict != "":
		novaFault(w, http.StatusConflict, conflict)
	case s.attachments[v.ID] != "":
		novaFault(w, http.StatusBadRequest, "Invalid volume: volume "+v.ID+" already attached")
	case s.Full:
		novaFault(w, http.StatusForbidden, "The maximum allowed number of disk devices (26) to attach to a single instance has been exceeded.")
	case v.Multiattach && novaMinor(r) < 60:
		novaFault(w, http.StatusBadRequest, "Multiattach volumes are only supported starting with compute API version 2.60.")
	default:
		if err := o.reserve(s, v.ID); err != nil {
			novaFault(w, http.StatusBadRequest, err.Error())
			return
		}
		o.later(func() {
			if take(&o.faults.FailLate) {
				o.release(s, v.ID)
				return
			}
			o.plug(s, v)
			o.complete(s, v.ID)
		})
		answer(w, http.StatusOK, object{"volumeAttachment": object{"volumeId": v.ID, "device": "/dev/vdb"}})
	}
}

// plug names the device as cloud-provider-openstack expects it (pkg/util/mount/mount.go).
func (o *OpenStack) plug(s *novaServer, v CinderVolume) {
	files := map[string]string{"serial": v.ID[:20]}
	if s.OnESXi {
		files = wwnPage(strings.ReplaceAll(v.ID, "-", ""))
	}
	_, err := os.Stat(o.file(v.ID))
	file, header := o.size(v.ID, v.Size*gibibyte), int64(0)
	if v.Encrypted {
		if header = luksHeader; err != nil {
			o.scramble(file, v.Size*gibibyte)
		}
	}
	o.attachBehind(header, s.name, v.ID, "", files)
}

// scramble shows what decrypting makes of sectors that were never written
// (systemd, issue 37328). Only the ends get it, to keep the file sparse.
func (o *OpenStack) scramble(file string, size int64) {
	f, err := os.OpenFile(file, os.O_WRONLY, 0)
	assert.NoError(o.t, err)
	defer f.Close()
	noise := make([]byte, 4*luksHeader)
	for _, offset := range []int64{0, size - int64(len(noise))} {
		_, _ = rand.Read(noise)
		_, err := f.WriteAt(noise, offset)
		assert.NoError(o.t, err)
	}
}

// detachVolume follows detach_volume in compute/api.py.
func (o *OpenStack) detachVolume(w http.ResponseWriter, r *http.Request) {
	volume, s := r.PathValue("volume"), o.servers[r.PathValue("server")]
	if s.attachments[volume] == "" {
		novaFault(w, http.StatusNotFound, "Instance "+s.id+" is not attached to volume "+volume)
		return
	}
	if conflict := s.conflict(r, "detach_volume"); conflict != "" {
		novaFault(w, http.StatusConflict, conflict)
		return
	}
	if s.VMState == shelved {
		o.release(s, volume)
	} else if err := o.act(volume, "os-begin_detaching", object{}); err != nil {
		novaFault(w, http.StatusBadRequest, err.Error())
		return
	} else {
		o.later(func() { o.finishDetach(s, volume) })
	}
	w.WriteHeader(http.StatusAccepted)
}

// finishDetach gives the volume its status back if it fails (virt/block_device.py, driver_detach).
func (o *OpenStack) finishDetach(s *novaServer, volume string) {
	if take(&o.faults.FailChange) {
		assert.NoError(o.t, o.act(volume, "os-roll_detaching", object{}))
		return
	}
	if s.name != Namesake {
		o.detach(volume)
	}
	o.release(s, volume)
}

func (o *OpenStack) beginDetach(prefix string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	v := o.Volume(prefix)
	require.NoError(o.t, o.act(v.ID, "os-begin_detaching", object{}))
	for _, s := range o.servers {
		if s.attachments[v.ID] != "" {
			time.AfterFunc(time.Second, func() { o.later(func() { o.finishDetach(s, v.ID) }) })
		}
	}
}

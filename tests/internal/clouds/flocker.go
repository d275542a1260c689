package clouds

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"stowage/driver/host"
	"stowage/tests/internal/harness"
)

// Flocker follows ClusterHQ/flocker at eaa586248: control/httpapi.py for the
// routes, none of which has pages, control/schema/ for what is valid, and ca/
// for certificates. So metadata and sizes never change, any number of datasets
// may share a name, a deleted one is listed for ever, and the control service
// accepts a move or a deletion whoever has the lease. Only the agents heed that.
type Flocker struct {
	*Cloud

	// Enter, if set, starts a command line on the node where the agents are to mount.
	Enter []string

	t        testing.TB
	nodes    map[string]flockerNode // by UUID
	datasets map[string]*flockerDataset
	leases   map[string]string // nodes by dataset

	// tag changes with every dataset and lease.
	tag int

	certificate tls.Certificate
}

type flockerNode struct{ name, era string }

type flockerSpec struct {
	Primary  string            `json:"primary"`
	Size     int64             `json:"maximum_size,omitempty"`
	Metadata map[string]string `json:"metadata"`
}

type flockerDataset struct {
	flockerSpec
	ID      string `json:"dataset_id"`
	Deleted bool   `json:"deleted"`

	// exists and mountedOn are what the agents have done so far.
	exists    bool
	mountedOn string
}

type flockerLease struct {
	Dataset string `json:"dataset_id"`
	Node    string `json:"node_uuid"`
}

func complain(w http.ResponseWriter, status int, description string) {
	answer(w, status, object{"description": description})
}

// NewFlocker starts a cluster with an agent on each of the machines. "node1" is the one that the tests run on.
func NewFlocker(t testing.TB, machines *Machines) *Flocker {
	c, server := listen(t, machines)
	f := &Flocker{Cloud: c, t: t, nodes: map[string]flockerNode{}, datasets: map[string]*flockerDataset{}, leases: map[string]string{}}
	for name := range machines.Zones {
		era := host.NewFilesystemID()
		if name == "node1" {
			era = harness.Run(t, "cat", "/proc/sys/kernel/random/boot_id")
		}
		f.nodes[host.NewFilesystemID()] = flockerNode{name, era}
		c.writeFile(t, name+".era", era+"\n")
	}
	server.TLS.GetConfigForClient = f.secure()
	c.Pool, c.AddDisk = f.PoolFor(f.Issue("user-stowage")), f.addDataset
	c.Disks = func(prefix string) int {
		return count(c, f.datasets, func(d *flockerDataset) bool { return strings.HasPrefix(d.Metadata["name"], prefix) && !d.Deleted })
	}
	t.Cleanup(f.stopAgents)

	mux := http.NewServeMux()
	for pattern, handler := range map[string]http.HandlerFunc{
		"GET /v1/configuration/datasets": f.listDatasets, "POST /v1/configuration/datasets": f.ifMatches(f.create),
		"POST /v1/configuration/datasets/{id}": f.ifMatches(f.move), "DELETE /v1/configuration/datasets/{id}": f.ifMatches(f.delete),
		"GET /v1/configuration/leases": f.listLeases, "POST /v1/configuration/leases": f.acquire, "DELETE /v1/configuration/leases/{id}": f.release,
		"GET /v1/state/datasets": f.state, "GET /v1/state/nodes": f.listNodes, "GET /v1/state/nodes/by_era/{era}": f.nodeByEra,
	} {
		mux.Handle(pattern, handler)
	}
	isCreate := func(r *http.Request, _ []byte) bool {
		return r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/datasets")
	}
	c.serve(server, mux, isCreate, func() {})
	return f
}

// EraFile returns the file that stands in for a machine's boot_id.
func (f *Flocker) EraFile(machine string) string {
	return filepath.Join(filepath.Dir(f.caFile), machine+".era")
}

// Issue makes STEM.crt and STEM.key, and returns the stem. Go sees only a common
// name in the certificate, as in those of flocker-ca.
func (f *Flocker) Issue(commonName string) string {
	dir := filepath.Dir(f.caFile)
	harness.Run(f.t, "sh", "-ec", `cd "$0"; openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj "/CN=$1" -keyout "$1.key" |
		openssl x509 -req -CA crt -CAkey key -out "$1.crt"`, dir, commonName)
	return filepath.Join(dir, commonName)
}

// PoolFor is like Pool, with the certificate that Issue made for stem.
func (f *Flocker) PoolFor(stem string) string {
	return fmt.Sprintf("backend: flocker\nsettings: {endpoint: '%s', caFile: %s, certFile: %[3]s.crt, keyFile: %[3]s.key}\n", f.url, f.caFile, stem)
}

// Present makes the service present the certificate that Issue made for stem as its own.
func (f *Flocker) Present(stem string) {
	certificate, err := tls.LoadX509KeyPair(stem+".crt", stem+".key")
	require.NoError(f.t, err)
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.certificate = certificate
}

// secure admits only the cluster's API users, and not its nodes, as rest_api_context_factory in ca/_validation.py does.
func (f *Flocker) secure() func(*tls.ClientHelloInfo) (*tls.Config, error) {
	f.Present(f.Issue("control-service"))
	text, err := os.ReadFile(f.caFile)
	require.NoError(f.t, err)
	cluster := x509.NewCertPool()
	cluster.AppendCertsFromPEM(text)
	isUser := func(s tls.ConnectionState) error {
		if !strings.HasPrefix(s.PeerCertificates[0].Subject.CommonName, "user-") {
			return errors.New("not a user")
		}
		return nil
	}
	return func(*tls.ClientHelloInfo) (*tls.Config, error) {
		f.mutex.Lock()
		defer f.mutex.Unlock()
		return &tls.Config{
			Certificates: []tls.Certificate{f.certificate}, MaxVersion: tls.VersionTLS12,
			ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: cluster, VerifyConnection: isUser,
		}, nil
	}
}

// ifMatches is _if_configuration_matches in httpapi.py.
func (f *Flocker) ifMatches(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if tag := r.Header.Get("X-If-Configuration-Matches"); tag != "" && tag != strconv.Itoa(f.tag) {
			complain(w, http.StatusPreconditionFailed, "Tag doesn't match.")
			return
		}
		next(w, r)
	}
}

func (f *Flocker) save() {
	f.tag++
	f.later(f.converge)
}

func (f *Flocker) listDatasets(w http.ResponseWriter, _ *http.Request) {
	all := []*flockerDataset{}
	for _, d := range f.datasets {
		all = append(all, d)
	}
	w.Header().Set("X-Configuration-Tag", strconv.Itoa(f.tag))
	answer(w, http.StatusOK, all)
}

// isValid has the limits of metadata and maximum_size in schema/types.yml.
func (s flockerSpec) isValid() bool {
	for key, value := range s.Metadata {
		if key == "" || utf8.RuneCountInString(key) > 256 || utf8.RuneCountInString(value) > 256 {
			return false
		}
	}
	return uuidPattern.MatchString(s.Primary) && len(s.Metadata) <= 16 && (s.Size == 0 || s.Size >= 64<<20 && s.Size%1024 == 0)
}

const flockerInvalid = "The provided JSON doesn't match the required schema."

func (f *Flocker) create(w http.ResponseWriter, r *http.Request) {
	spec, err := decodeStrictly[flockerSpec](r.Body)
	if err != nil || !spec.isValid() {
		complain(w, http.StatusBadRequest, flockerInvalid)
		return
	}
	d := &flockerDataset{flockerSpec: spec, ID: host.NewFilesystemID()}
	f.datasets[d.ID] = d
	f.save()
	answer(w, http.StatusCreated, d)
}

// move looks at no lease, as update_dataset does not.
func (f *Flocker) move(w http.ResponseWriter, r *http.Request) {
	body, err := decodeStrictly[struct{ Primary string }](r.Body)
	switch d := f.datasets[r.PathValue("id")]; {
	case err != nil || !uuidPattern.MatchString(body.Primary):
		complain(w, http.StatusBadRequest, flockerInvalid)
	case d == nil:
		complain(w, http.StatusNotFound, "Dataset not found.")
	case d.Deleted:
		complain(w, http.StatusMethodNotAllowed, "The dataset has been deleted.")
	default:
		d.Primary = body.Primary
		f.save()
		answer(w, http.StatusOK, d)
	}
}

// delete only marks the dataset, and looks at no lease, as delete_dataset does.
func (f *Flocker) delete(w http.ResponseWriter, r *http.Request) {
	d := f.datasets[r.PathValue("id")]
	if d == nil {
		complain(w, http.StatusNotFound, "Dataset not found.")
		return
	}
	d.Deleted = true
	f.save()
	answer(w, http.StatusOK, d)
}

func (f *Flocker) listLeases(w http.ResponseWriter, _ *http.Request) {
	all := []object{}
	for dataset, node := range f.leases {
		all = append(all, object{"dataset_id": dataset, "node_uuid": node, "expires": nil})
	}
	answer(w, http.StatusOK, all)
}

// acquire answers 201, 200 or 409 as acquire_lease does. It requires expires, and simulates only leases that have none.
func (f *Flocker) acquire(w http.ResponseWriter, r *http.Request) {
	text, _ := io.ReadAll(r.Body)
	lease, err := decodeStrictly[struct {
		flockerLease
		Expires *float64
	}](strings.NewReader(string(text)))
	switch holder := f.leases[lease.Dataset]; {
	case err != nil, !uuidPattern.MatchString(lease.Dataset), !uuidPattern.MatchString(lease.Node), !strings.Contains(string(text), `"expires":null`):
		complain(w, http.StatusBadRequest, flockerInvalid)
	case holder == lease.Node:
		answer(w, http.StatusOK, lease.flockerLease)
	case holder != "":
		complain(w, http.StatusConflict, "Lease already held.")
	default:
		f.leases[lease.Dataset] = lease.Node
		f.save()
		answer(w, http.StatusCreated, lease.flockerLease)
	}
}

func (f *Flocker) release(w http.ResponseWriter, r *http.Request) {
	lease := flockerLease{r.PathValue("id"), f.leases[r.PathValue("id")]}
	if lease.Node == "" {
		complain(w, http.StatusNotFound, "Lease not found.")
		return
	}
	delete(f.leases, lease.Dataset)
	f.save()
	answer(w, http.StatusOK, lease)
}

// state gives only the id of a dataset that no node has, as state_datasets does.
func (f *Flocker) state(w http.ResponseWriter, _ *http.Request) {
	all := []object{}
	for _, d := range f.datasets {
		if d.mountedOn != "" {
			all = append(all, object{"dataset_id": d.ID, "primary": d.mountedOn, "path": f.mountPoint(d)})
		} else if d.exists {
			all = append(all, object{"dataset_id": d.ID})
		}
	}
	answer(w, http.StatusOK, all)
}

func (f *Flocker) listNodes(w http.ResponseWriter, _ *http.Request) {
	all := []object{}
	for id, n := range f.nodes {
		all = append(all, object{"uuid": id, "host": n.name})
	}
	answer(w, http.StatusOK, all)
}

// nodeByEra is get_node_by_era.
func (f *Flocker) nodeByEra(w http.ResponseWriter, r *http.Request) {
	for id, n := range f.nodes {
		if n.era == r.PathValue("era") {
			answer(w, http.StatusOK, object{"uuid": id})
			return
		}
	}
	complain(w, http.StatusNotFound, "No node found with given era.")
}

// Leases returns the number of leases.
func (f *Flocker) Leases() int { return count(f.Cloud, f.leases, func(string) bool { return true }) }

// Home returns the machine that is the primary of the named dataset.
func (f *Flocker) Home(name string) string {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	for _, d := range f.datasets {
		if d.Metadata["name"] == name && !d.Deleted {
			return f.nodes[d.Primary].name
		}
	}
	return ""
}

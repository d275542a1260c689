//go:build !lite

package flocker

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

const (
	datasetsPath = "/configuration/datasets"
	leasesPath   = "/configuration/leases"

	// controlName is the common name in every control service's certificate, whatever its address.
	controlName = "control-service"

	// eraFile holds the boot ID, which Flocker calls the node's era. The node's agent registers under it.
	eraFile = "/proc/sys/kernel/random/boot_id"
)

// control is a client of Flocker's control service. The service's "configuration" is the desired state, and its "state"
// is what the agents last reported.
type control struct{ remote.Client }

func (b backend) connect() (control, error) {
	certificate, certErr := b.states.ReadSetting("certFile")
	key, keyErr := b.states.ReadSetting("keyFile")
	roots, caErr := remote.RootCAs(b.states)
	if err := cmp.Or(certErr, keyErr, caErr); err != nil {
		return control{}, err
	}
	if roots == nil {
		return control{}, backends.ErrInvalid.Errorf("the pool's caFile is empty; it must name the cluster's certificate")
	}
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return control{}, backends.ErrDenied.Errorf("the pool's certFile and keyFile are not a certificate and its key in PEM form; make them with `flocker-ca create-api-certificate`")
	}
	transport := remote.TransportWith(&tls.Config{
		MinVersion: tls.VersionTLS12, InsecureSkipVerify: true, VerifyConnection: verifyControl(roots),
		// Always send the certificate, even if it is from another cluster's CA, so that the service says what is wrong
		// with it.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil },
	})
	return control{remote.Client{Service: "Flocker", URL: strings.TrimSuffix(b.Settings["endpoint"], "/") + "/v1", Transport: transport}}, nil
}

// verifyControl replaces Go's hostname verification. flocker-ca issues X.509 version 1 certificates, in which Go
// ignores alternative names. So only the common name distinguishes the control service from the cluster's nodes and
// users.
func verifyControl(roots *x509.CertPool) func(tls.ConnectionState) error {
	return func(s tls.ConnectionState) error {
		leaf := s.PeerCertificates[0]
		_, err := leaf.Verify(x509.VerifyOptions{Roots: roots})
		if err == nil && leaf.Subject.CommonName != controlName {
			err = fmt.Errorf("the certificate is that of %s, not of %s", backends.Quote(leaf.Subject.CommonName), controlName)
		}
		if err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: s.PeerCertificates, Err: err}
		}
		return nil
	}
}

func get[Result any](ctx context.Context, c control, path string) (result Result, _ remote.Response, _ error) {
	response, err := c.Do(ctx, remote.Request{Method: http.MethodGet, Path: path, Result: &result})
	return result, response, err
}

// dataset is a dataset's entry in the configuration.
type dataset struct {
	ID       string            `json:"dataset_id,omitempty"`
	Primary  string            `json:"primary"`
	Size     int64             `json:"maximum_size,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Deleted  bool              `json:"deleted,omitempty"`
}

// configuration is the desired state, without the deleted datasets that the service lists for ever.
type configuration struct {
	datasets []dataset

	// unchanged is a precondition header. A request that carries it fails if any dataset or lease has changed since
	// this configuration was read.
	unchanged http.Header
}

func (c control) configuration(ctx context.Context) (configuration, error) {
	all, response, err := get[[]dataset](ctx, c, datasetsPath)
	tag := response.Header.Get("X-Configuration-Tag")
	if err == nil && tag == "" {
		err = c.MalformedResponse()
	}
	return configuration{slices.DeleteFunc(all, func(d dataset) bool { return d.Deleted }), http.Header{"X-If-Configuration-Matches": {tag}}}, err
}

// change runs op on the current configuration, and repeats that for as long as op's precondition fails.
func (c control) change(ctx context.Context, op func(configuration) (remote.Response, error)) error {
	return remote.Until(ctx, func() (bool, error) {
		now, err := c.configuration(ctx)
		if err != nil {
			return false, err
		}
		response, err := op(now)
		if response.Status == http.StatusPreconditionFailed {
			return false, nil
		}
		return true, err
	})
}

// find looks up a dataset by ID or by name. It refuses an ambiguous name, since Flocker lets any number of datasets
// share one.
func (c configuration) find(reference string) (dataset, error) {
	var named []dataset
	for _, d := range c.datasets {
		if d.ID == strings.ToLower(reference) {
			return d, nil
		}
		if d.Metadata[nameField] == reference {
			named = append(named, d)
		}
	}
	switch len(named) {
	case 0:
		return dataset{}, backends.ErrNotFound.Errorf("Flocker has no dataset %s", backends.Quote(reference))
	case 1:
		return named[0], nil
	}
	return dataset{}, backends.ErrConflict.Errorf("the datasets %s and %s are both named %s, so neither is used; delete one, or give the other's id as existing",
		named[0].ID, named[1].ID, backends.Quote(reference))
}

func (c control) find(ctx context.Context, reference string) (dataset, error) {
	now, err := c.configuration(ctx)
	if err != nil {
		return dataset{}, err
	}
	return now.find(reference)
}

// manifestation is Flocker's term for a dataset's entry in the state. While the dataset is moving between nodes, only
// ID is set.
type manifestation struct {
	ID      string `json:"dataset_id"`
	Primary string `json:"primary"`
	Path    string `json:"path"`
}

// await polls the state until reached is true of the dataset. Flocker's agents never report a failure, but keep
// retrying, so the only failure is a timeout.
func (c control) await(ctx context.Context, id, what string, reached func(manifestation) (bool, error)) error {
	err := remote.Until(ctx, func() (bool, error) {
		all, _, err := get[[]manifestation](ctx, c, "/state/datasets")
		if i := slices.IndexFunc(all, func(m manifestation) bool { return m.ID == id }); i >= 0 {
			return reached(all[i])
		}
		return false, err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return backends.ErrUnavailable.Errorf("Flocker has not %s dataset %s in time; try again, and see the logs of flocker-dataset-agent", what, id)
	}
	return err
}

func (c control) awaitCreation(ctx context.Context, id string) error {
	return c.await(ctx, id, "created or found", func(manifestation) (bool, error) { return true, nil })
}

type node struct {
	UUID string `json:"uuid"`
	Host string `json:"host"`
}

var errNoAgent = backends.ErrUnavailable.Errorf("Flocker has not heard from this node since it booted; start flocker-dataset-agent here")

func (c control) thisNode(ctx context.Context) (string, error) {
	era, err := os.ReadFile(eraFile)
	if err != nil {
		return "", err
	}
	n, response, err := get[node](ctx, c, "/state/nodes/by_era/"+strings.TrimSpace(string(era)))
	if response.Status == http.StatusNotFound {
		return "", errNoAgent
	}
	return n.UUID, err
}

func (c control) nodes(ctx context.Context) ([]node, error) {
	all, _, err := get[[]node](ctx, c, "/state/nodes")
	return all, err
}

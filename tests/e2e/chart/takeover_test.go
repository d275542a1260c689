//go:build e2e

package chart

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/version"
)

// serveObjects stands in for an API server that holds the objects, as far as Helm's dry run asks. It returns a kubeconfig.
func serveObjects(t *testing.T, o objects) string {
	replies := map[string]any{"/version": version.Info{Major: "1", Minor: "34", GitVersion: "v1.34.0"}, "/api": metav1.APIVersions{Versions: []string{"v1"}}}
	var groups metav1.APIGroupList
	resources := map[string]*metav1.APIResourceList{}
	for _, object := range o {
		groupVersion, kind := field[string](t, object, "apiVersion"), field[string](t, object, "kind")
		group, _, named := strings.Cut(groupVersion, "/")
		prefix := "/api/v1"
		if named {
			prefix = "/apis/" + groupVersion
		}
		if resources[prefix] == nil {
			resources[prefix] = &metav1.APIResourceList{GroupVersion: groupVersion}
			replies[prefix] = resources[prefix]
			if named {
				groups.Groups = append(groups.Groups, metav1.APIGroup{Name: group, Versions: []metav1.GroupVersionForDiscovery{{GroupVersion: groupVersion, Version: "v1"}}})
			}
		}
		plural := strings.Replace(strings.ToLower(kind)+"s", "sss", "sses", 1)
		namespace, namespaced := field[map[string]any](t, object, "metadata")["namespace"].(string)
		resources[prefix].APIResources = append(resources[prefix].APIResources, metav1.APIResource{Name: plural, Kind: kind, Namespaced: namespaced})
		if namespaced {
			prefix += "/namespaces/" + namespace
		}
		replies[path.Join(prefix, plural, field[string](t, object, "metadata", "name"))] = object
	}
	replies["/apis"] = groups
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if reply, found := replies[r.URL.Path]; found {
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(reply) // Helm reports a broken reply
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return write(t, fmt.Sprintf("{current-context: a, contexts: [{name: a, context: {cluster: a}}], clusters: [{name: a, cluster: {server: %q}}]}", server.URL))
}

func TestTheChartStopsATakeoverThatCannotFinish(t *testing.T) {
	text, err := os.ReadFile("../testdata/released-manifests.yaml")
	require.NoError(t, err)
	released := parse(t, string(text))
	install := func(values string) error {
		_, err := template(t, values, "--dry-run=server", "--take-ownership", "--disable-openapi-validation", "--kubeconfig", serveObjects(t, released))
		return err
	}
	requireCause(t, install(""), "kubectl -n stowage delete daemonset stowage")
	requireCause(t, install("namespace: other"), "kubectl -n stowage delete daemonset stowage")
	requireCause(t, install("pools: [{name: fast, backend: image}]"), "the values leave out: local")
	requireCause(t, install("reclaimPolicy: Retain"), "kubectl delete storageclass stowage-local")

	daemonSet := field[map[string]any](t, released["DaemonSet/stowage"], "metadata")
	daemonSet["name"] = "another"
	require.NoError(t, install(""), "once the DaemonSet is gone")

	daemonSet["name"], daemonSet["annotations"] = "stowage", map[string]string{"meta.helm.sh/release-name": "stowage"}
	require.NoError(t, install(""), "once the DaemonSet is Helm's")
}

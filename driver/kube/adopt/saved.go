package adopt

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/host"
	"stowage/driver/pool"
)

// saved is written before anything is changed. It is all that a run needs in
// order to resume after a kill, or to undo.
type saved struct {
	host.Versioned

	// Cluster is the uid of kube-system, so that no file is replayed in another cluster.
	Cluster string `json:"cluster"`

	Volume   *corev1.PersistentVolume      `json:"volume"`
	Claim    *corev1.PersistentVolumeClaim `json:"claim,omitempty"`
	Adopted  *corev1.PersistentVolume      `json:"adopted"`
	PoolText string                        `json:"pool"`

	// Notes say what the translation could not keep.
	Notes []string `json:"notes,omitempty"`

	// Done keeps a later run from bringing back objects that were since deleted on purpose.
	Done bool `json:"done,omitempty"`
}

func (s *saved) poolName() string {
	return strings.TrimPrefix(s.Adopted.Spec.FlexVolume.Driver, pool.Vendor+"/")
}

func (c Cluster) file(volume string) string { return filepath.Join(c.Dir, "volumes", volume) }

func (c Cluster) save(s *saved) error {
	path := c.file(s.Volume.Name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	// The pool's file is the operator's to edit.
	if poolFile := filepath.Join(c.Dir, s.poolName()+".yaml"); !fileExists(poolFile) {
		if err := host.ReplaceFile(poolFile, []byte(s.PoolText), 0o644); err != nil {
			return err
		}
	}
	if err := host.WriteDocument(path, s); err != nil {
		return err
	}
	return errors.Join(host.Sync(filepath.Dir(path)), host.Sync(c.Dir), host.Sync(filepath.Dir(c.Dir)))
}

func fileExists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (c Cluster) identity(ctx context.Context) (string, error) {
	namespace, err := c.Client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	return string(namespace.UID), nil
}

func (c Cluster) loadAll(identity string) (map[string]*saved, error) {
	entries, err := host.ReadDir(c.file(""))
	if err != nil {
		return nil, err
	}
	all := map[string]*saved{}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		s := new(saved)
		if err := host.ReadDocument(c.file(entry.Name()), s); err != nil {
			return nil, err
		}
		if s.Cluster != identity || s.Volume == nil || s.Adopted == nil || s.Adopted.Spec.FlexVolume == nil {
			return nil, fmt.Errorf("%s is not from this cluster; choose another --dir", c.file(entry.Name()))
		}
		all[s.Volume.Name] = s
	}
	return all, nil
}

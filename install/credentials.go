package install

import (
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// Credentials copies the files in dir to where only root can read them, so that
// the driver has them when no pod is running. It removes none: a Secret that is
// deleted by mistake must not stop volumes from mounting.
func Credentials(p pool.Pool, dir string) error {
	files, err := readCredentials(dir)
	if err != nil {
		return err
	}
	return storeCredentials(p, files)
}

func readCredentials(dir string) (files []file, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, backends.ErrInvalid.Errorf("cannot read the credentials: %w", err)
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue // the kubelet keeps its own links there, such as ..data
		}
		content, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return nil, backends.ErrInvalid.Errorf("cannot read the credentials: %w", err)
		}
		files = append(files, file{entry.Name(), content, 0o600})
	}
	return files, nil
}

func storeCredentials(p pool.Pool, files []file) error {
	if len(files) == 0 {
		return nil
	}
	private := filepath.Join(p.Dir(), backends.CredentialsDir)
	if err := host.MakeDir(private); err != nil {
		return err
	}
	_, err := replace(private, files)
	return err
}

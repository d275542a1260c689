// Package nodestate stores what a node must remember about each shared volume that it has open. Close needs it, because
// Close receives only a key, and no secrets.
//
//	POOL/open/KEY/state.json   written before anything is opened, and removed last
//	POOL/open/KEY/mount/       a mount point for the backend
//	/run/stowage/...           the secret that Open was given, on a tmpfs and readable only by root
package nodestate

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	stateFile  = "state.json"
	secretsDir = "/run/stowage"
)

// State records that a volume may be open on this node.
type State struct {
	host.Versioned

	// Name and ID are the storage system's own identifiers for the volume.
	Name string `json:"name"`
	ID   string `json:"id,omitempty"`

	// Via records how the volume was opened, since the pool's settings may change while it is open.
	Via string `json:"via,omitempty"`

	// AttachedTo is set from Attach until Detach.
	AttachedTo string `json:"attachedTo,omitempty"`
}

// Store holds the states of one pool's volumes, and finds the pool's credential.
type Store struct {
	config backends.Config

	// secretKey is the credential's key in a Secret. fileSetting is the setting in pool.yaml that names its file.
	secretKey, fileSetting string
}

// New returns a pool's store. A backend with no credential passes empty names.
func New(c backends.Config, secretKey, fileSetting string) Store {
	return Store{config: c, secretKey: secretKey, fileSetting: fileSetting}
}

func (s Store) dir(key string) string { return filepath.Join(s.config.Dir, "open", key) }

func (s Store) secretFile(key string) string {
	return filepath.Join(secretsDir, backends.Key(s.config.Dir, key))
}

// MountDir returns the volume's mount point, which Write creates.
func (s Store) MountDir(key string) string { return filepath.Join(s.dir(key), "mount") }

// Read returns the volume's state, and reports whether it has one and so may be open.
func (s Store) Read(key string) (state State, open bool, err error) {
	err = host.ReadDocument(filepath.Join(s.dir(key), stateFile), &state)
	return state, err == nil, host.IgnoreMissing(err)
}

// Keys returns the keys of the volumes that may be open.
func (s Store) Keys() (keys []string, err error) {
	entries, err := host.ReadDir(s.dir(""))
	for _, entry := range entries {
		keys = append(keys, entry.Name())
	}
	return keys, err
}

// Debris returns the keys whose directory has no state file, because the first Write or a Remove was interrupted. After
// a mount, the engine's record leads Close to such a directory. After an attach there is no record, so gc must find it
// this way.
func (s Store) Debris() ([]string, error) {
	keys, err := s.Keys()
	return slices.DeleteFunc(keys, func(key string) bool { return !s.isLeftover(key) }), err
}

// Sweep removes a directory that Debris returned, unless it has a state file by now.
func (s Store) Sweep(key string) error {
	if !s.isLeftover(key) {
		return nil
	}
	return s.Remove(key)
}

func (s Store) isLeftover(key string) bool {
	_, open, err := s.Read(key)
	return !open && err == nil && backends.IsKey(key)
}

// Write stores the state durably, and saves this call's secret for Close.
func (s Store) Write(key string, state State) error {
	for _, dir := range []string{s.dir(""), s.dir(key)} {
		if err := host.MakeDir(dir); err != nil {
			return err
		}
	}
	if err := os.Mkdir(s.MountDir(key), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := host.WriteDocument(filepath.Join(s.dir(key), stateFile), &state); err != nil {
		return err
	}
	if secret, given := s.config.Secrets[s.secretKey]; given {
		if err := errors.Join(host.MakeDir(secretsDir), host.ReplaceFile(s.secretFile(key), secret, 0o600)); err != nil {
			return err
		}
	}
	return errors.Join(host.Sync(s.dir(key)), host.Sync(s.dir("")))
}

// Remove deletes the state, the saved secret and the mount point of a closed volume. It succeeds if they are already
// gone.
func (s Store) Remove(key string) error {
	if err := host.CheckDir(s.dir(key)); err != nil {
		return host.IgnoreMissing(err)
	}
	state := filepath.Join(s.dir(key), stateFile)
	for _, path := range []string{s.MountDir(key), s.secretFile(key), state, filepath.Join(s.dir(key), host.DraftName(stateFile))} {
		if err := host.IgnoreMissing(os.Remove(path)); err != nil {
			return err
		}
	}
	host.Checkpoint("state-removed")
	return host.IgnoreMissing(os.Remove(s.dir(key)))
}

// Credential returns the first of these that exists: this call's secret, the secret with which the volume was opened,
// and the content of the pool's credential file. It returns nil if there is none.
func (s Store) Credential(key string) ([]byte, error) {
	if secret, given := s.config.Secrets[s.secretKey]; given {
		return secret, nil
	}
	if len(s.config.Secrets) > 0 {
		return nil, backends.ErrInvalid.Errorf("the volume's Secret has no key %q; add it, or remove secretRef", s.secretKey)
	}
	if kept, err := os.ReadFile(s.secretFile(key)); !errors.Is(err, fs.ErrNotExist) {
		return kept, err
	}
	content, err := s.ReadSetting(s.fileSetting)
	return bytes.TrimSpace(content), err
}

// ReadSetting returns the content of the file that a setting names, or nil if it
// is not set. A relative path is in the pool's credentials directory.
func (s Store) ReadSetting(setting string) ([]byte, error) {
	path := s.config.Settings[setting]
	if path == "" {
		return nil, nil
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(s.config.Dir, backends.CredentialsDir, path)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		// Leave the path out of the message, in case someone has put the secret itself in the setting.
		return nil, backends.ErrDenied.Errorf("cannot read the file that the pool's %s names: %w; put it on this node, or in the Secret stowage-%s",
			setting, errors.Unwrap(err), s.config.Pool)
	}
	return content, nil
}

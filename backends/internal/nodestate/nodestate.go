// Package nodestate is what a node must remember of the shared volumes that it
// has open, since Close gets only a key and no secrets:
//
//	POOL/open/KEY/state.json   written before anything is opened, and removed last
//	POOL/open/KEY/mount/       for the backend to mount on
//	/run/stowage/...           the secret that Open was given: in memory, and root's alone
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

// State says that a volume may be open.
type State struct {
	host.Versioned

	// Name and ID are the storage's own, for the volume.
	Name string `json:"name"`
	ID   string `json:"id,omitempty"`

	// Via is how it was opened, which the pool's settings may no longer say.
	Via string `json:"via,omitempty"`

	// AttachedTo is set from Attach until Detach.
	AttachedTo string `json:"attachedTo,omitempty"`
}

// Store holds one pool's states, and finds its credential.
type Store struct {
	config backends.Config

	// secretKey names the credential in a Secret, and fileSetting in pool.yaml.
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

// MountDir is made by Write.
func (s Store) MountDir(key string) string { return filepath.Join(s.dir(key), "mount") }

// Read reports whether the volume may be open, and how.
func (s Store) Read(key string) (state State, open bool, err error) {
	err = host.ReadDocument(filepath.Join(s.dir(key), stateFile), &state)
	return state, err == nil, host.IgnoreMissing(err)
}

// Keys returns those of the volumes that may be open.
func (s Store) Keys() (keys []string, err error) {
	entries, err := host.ReadDir(s.dir(""))
	for _, entry := range entries {
		keys = append(keys, entry.Name())
	}
	return keys, err
}

// Debris returns the keys whose first Write, or whose Remove, was cut short. Close
// comes to those of a mount, but an attachment has no record that would lead it there.
func (s Store) Debris() ([]string, error) {
	keys, err := s.Keys()
	return slices.DeleteFunc(keys, func(key string) bool { return !s.isDebris(key) }), err
}

// Sweep removes what such a call left.
func (s Store) Sweep(key string) error {
	if !s.isDebris(key) {
		return nil
	}
	return s.Remove(key)
}

func (s Store) isDebris(key string) bool {
	_, open, err := s.Read(key)
	return !open && err == nil && backends.IsKey(key)
}

// Write makes the state durable, and keeps this call's secret for Close.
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

// Remove forgets a volume that is closed. It needs no state to be there.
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

// Credential returns this call's secret, or else the one with which the volume
// was opened, or else the content of the pool's file. It is nil if there is none.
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
		// Without the path, in case somebody has put the secret itself there.
		return nil, backends.ErrDenied.Errorf("cannot read the file that the pool's %s names: %w; put it on this node, or in the Secret stowage-%s",
			setting, errors.Unwrap(err), s.config.Pool)
	}
	return content, nil
}

//go:build !lite

package clouddisk

import "stowage/backends"

func (s Service) constructor() func(backends.Config) (backends.Backend, error) {
	return func(c backends.Config) (backends.Backend, error) {
		if s.Immutable {
			return immutableBackend{backend{s, newConfig(c)}}, nil
		}
		return editableBackend{backend{s, newConfig(c)}}, nil
	}
}

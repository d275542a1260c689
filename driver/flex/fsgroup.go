package flex

import (
	"math"
	"strconv"

	"stowage/backends"
	"stowage/driver/internal/optionkey"
)

const fsGroupKey = optionkey.FSGroup

// fsGroupOf returns the pod's fsGroup, or nil if it has none. It returns a pointer because 0 is a valid group.
func fsGroupOf(object map[string]string) (*int, error) {
	if object[fsGroupKey] == "" {
		return nil, nil
	}
	text, err := backends.Between(0, math.MaxInt32)(object[fsGroupKey])
	if err != nil {
		return nil, backends.ErrInvalid.Errorf("%s: %w", fsGroupKey, err)
	}
	gid, err := strconv.Atoi(text)
	return &gid, err
}

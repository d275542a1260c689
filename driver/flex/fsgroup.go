package flex

import (
	"math"
	"strconv"

	"stowage/backends"
)

const fsGroupKey = kubernetesPrefix + "mounterArgs.FsGroup"

// fsGroupOf returns nil for a pod that has none, since 0 is a group too.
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

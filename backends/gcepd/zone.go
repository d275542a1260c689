//go:build !lite

package gcepd

import (
	"context"
	"path"

	"stowage/backends"
)

// zonesWithInstances returns the zones in which the project has instances. Unreachable zones are left out, since no
// disk could be created there now.
func (c cloud) zonesWithInstances(ctx context.Context) (zones []string, err error) {
	err = c.listAll(ctx, "instances", "", func(page aggregatedList) {
		for name, scope := range page.Items {
			if len(scope.Instances) > 0 {
				zones = append(zones, path.Base(name))
			}
		}
	})
	if err == nil && len(zones) == 0 {
		return nil, backends.ErrInvalid.Errorf("project %s has no instances to take a zone from; give the parameter zone", c.project)
	}
	return zones, classify(err)
}

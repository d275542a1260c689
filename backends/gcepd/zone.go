//go:build !lite

package gcepd

import (
	"cmp"
	"context"
	"hash/crc32"
	"path"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/api/compute/v1"

	"stowage/backends"
)

// chooseZone takes the selected node's, or else spreads volumes over the class's
// zones, or over those in which the project has instances.
func (c cloud) chooseZone(ctx context.Context, s backends.Spec) (string, error) {
	if s.Options["zone"] != "" && s.Options["zones"] != "" {
		return "", backends.ErrInvalid.Errorf("both zone and zones are given; remove one")
	}
	zones := strings.FieldsFunc(s.Options["zone"]+s.Options["zones"], func(r rune) bool { return r == ',' })
	switch {
	case s.Zone != "" && len(zones) > 0 && !slices.Contains(zones, s.Zone):
		return "", backends.ErrInvalid.Errorf("the pod's node is in zone %s, which the class's parameters leave out; use allowedTopologies instead, which the scheduler heeds", s.Zone)
	case s.Zone != "":
		return resourceName(s.Zone)
	case len(zones) > 0:
		return spread(zones, cmp.Or(s.Labels.Claim, s.Labels.Name)), nil
	}
	err := c.listInstances(ctx, func(page *compute.InstanceAggregatedList) error {
		for name, scope := range page.Items {
			if len(scope.Instances) > 0 {
				zones = append(zones, path.Base(name))
			}
		}
		return nil
	})
	if err == nil && len(zones) == 0 {
		err = backends.ErrInvalid.Errorf("project %s has no instances to take a zone from; give the parameter zone", c.project)
	}
	if err != nil {
		return "", explain(err)
	}
	return spread(zones, cmp.Or(s.Labels.Claim, s.Labels.Name)), nil
}

// spread puts the claims of a StatefulSet, TEMPLATE-SET-N, in one zone after
// another, and all those of one pod in the same.
func spread(zones []string, claim string) string {
	slices.Sort(zones)
	zones = slices.Compact(zones)
	words := strings.Split(path.Base(claim), "-")
	ordinal, err := strconv.ParseUint(words[len(words)-1], 10, 32)
	if err == nil && len(words) > 1 {
		claim = words[len(words)-2]
	}
	return zones[(uint64(crc32.ChecksumIEEE([]byte(claim)))+ordinal)%uint64(len(zones))]
}

package clouddisk

import (
	"cmp"
	"hash/crc32"
	"path"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
)

// The StorageClass options that ChooseZone reads.
var (
	ZoneOption  = backends.Option{Name: "zone", Scope: backends.ClassScope, Parse: zoneName, Help: "The zone"}
	ZonesOption = backends.Option{Name: "zones", Scope: backends.ClassScope, Parse: parseZones, Help: "Zones to choose from, separated by commas"}

	zoneName = backends.Word("-")
)

func parseZones(text string) (_ string, err error) {
	zones := strings.Split(text, ",")
	for i := range zones {
		if zones[i], err = zoneName(strings.TrimSpace(zones[i])); err != nil {
			return "", err
		}
	}
	return strings.Join(zones, ","), nil
}

// ChooseZone returns the zone for a new disk: that of the selected node, if there is one. Otherwise it spreads volumes
// over the class's zones or, if it names none, over the zones that have machines. It returns "" if there are no zones.
func ChooseZone(s backends.Spec, ofMachines func() ([]string, error)) (_ string, err error) {
	one, several := s.Options[ZoneOption.Name], s.Options[ZonesOption.Name]
	zones := strings.FieldsFunc(one+several, func(r rune) bool { return r == ',' })
	switch {
	case one != "" && several != "":
		return "", backends.ErrInvalid.Errorf("both zone and zones are given; remove one")
	case s.Zone != "" && len(zones) > 0 && !slices.Contains(zones, s.Zone):
		return "", backends.ErrInvalid.Errorf("the pod's node is in zone %s, which the class's parameters leave out; use allowedTopologies instead, which the scheduler heeds", s.Zone)
	case s.Zone != "":
		return zoneName(s.Zone)
	case len(zones) == 0:
		if zones, err = ofMachines(); err != nil || len(zones) == 0 {
			return "", err
		}
	}
	return spread(zones, cmp.Or(s.Labels.Claim, s.Labels.Name)), nil
}

// spread picks a zone from a claim's name. A StatefulSet's claims are named TEMPLATE-SET-N, so it gives successive
// ordinals successive zones, and all claims of one pod the same zone.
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

package lvm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/host"
)

var fuzzedKey = backends.Key("local", "data")

const fuzzedLabels = `{"version":1,"labels":{"name":"data"}}`

// Whatever tags a logical volume has, it is removed as a draft only if it is the pool's and has no labels, and labels
// that are read from it can be stored again in a tag that lvm accepts.
func FuzzTags(f *testing.F) {
	f.Add(namePrefix+fuzzedKey, poolTag+"local,"+draftTag, fuzzedLabels)
	f.Add(namePrefix+fuzzedKey+scratchSuffix, poolTag+"local,"+draftTag, "")
	f.Add("root", poolTag+"other", "")
	b := &backend{pool: "local", group: "vg"}
	f.Fuzz(func(t *testing.T, name, tags, labels string) {
		lv := logicalVolume{name: name, tags: strings.Split(tags, ",")}
		if labels != "" {
			tag := encodeTag(labels)
			require.Regexp(t, `^[A-Za-z0-9_+.\-/=!:#&]+$`, tag, "see VALID NAMES in lvm(8)")
			lv.tags = slices.Insert(lv.tags, 0, tag)
			text, err := b.labelsText(&lv)
			require.NoError(t, err)
			require.Equal(t, labels, text)
		}
		isOwn := strings.HasPrefix(name, "stowage.") && slices.Contains(lv.tags, "stowage.pool=local")
		if b.isDraft(&lv) {
			require.True(t, isOwn && labels == "")
		}
		if got, err := b.volume(&group{volumes: []logicalVolume{lv}}, fuzzedKey); err == nil {
			require.True(t, isOwn && !b.isDraft(&lv))
			if want, err := host.DecodeLabels("the input", labels); err == nil {
				require.Equal(t, want, got.Labels)
			}
		}
	})
}

// Whatever lvm prints, Lookup and List agree, and a volume is called absent only after a report of the whole group.
func FuzzReport(f *testing.F) {
	const report = `{"report":[{"vg":[{"vg_attr":"%s","vg_size":"9","vg_free":"1","vg_extent_size":"4","vg_tags":""}],"lv":[{"lv_name":"%s","lv_size":"8","lv_tags":"%s"}]}]}`
	f.Add(fmt.Sprintf(report, "wz--n-", namePrefix+fuzzedKey, poolTag+"local,"+encodeTag(fuzzedLabels)))
	f.Add(fmt.Sprintf(report, "wz-pn-", "root", ""))
	f.Add(`{"report":[]}`)
	dir := f.TempDir()
	require.NoError(f, os.WriteFile(dir+"/lvm", []byte("#!/bin/sh\nexec cat \"$0.output\"\n"), 0o700))
	f.Setenv("PATH", dir)
	b := &backend{pool: "local", group: "vg"}
	f.Fuzz(func(t *testing.T, output string) {
		require.NoError(t, os.WriteFile(dir+"/lvm.output", []byte(output), 0o600))
		found, err := b.Lookup(t.Context(), fuzzedKey)
		listed, listErr := b.List(t.Context())
		require.Equal(t, err == nil, slices.ContainsFunc(listed, func(v backends.Volume) bool { return v.Key == fuzzedKey }))
		if err == nil {
			require.Contains(t, listed, found)
		} else if errors.Is(err, backends.ErrNotFound) {
			require.True(t, listErr == nil || errors.As(listErr, new(backends.VolumeError)), "%v", listErr)
			require.Regexp(t, `"..--.-`, output, "the group's attributes")
		}
	})
}

package clouddisk

import (
	"encoding/base32"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// Labels are spread over the tags stowage-0, stowage-1 and so on, in a form
// that the strictest cloud takes: up to 63 lower-case letters and digits each.
const (
	tagPrefix = "stowage-"
	tagLength = 63

	// aliasTag, on a borrowed disk, has the key of its PV.
	aliasTag = "stowage-pv"
)

var tagEncoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

func tagName(n int) string { return tagPrefix + strconv.Itoa(n) }

// withLabels keeps the tags that are somebody else's.
func withLabels(old map[string]string, l backends.Labels) (map[string]string, error) {
	tags := map[string]string{}
	maps.Copy(tags, old)
	for n := 0; tags[tagName(n)] != ""; n++ {
		delete(tags, tagName(n))
	}
	text, err := host.EncodeLabels(l)
	for n, part := range slices.Collect(slices.Chunk(tagEncoding.AppendEncode(nil, []byte(text)), tagLength)) {
		tags[tagName(n)] = string(part)
	}
	return tags, err
}

func (d Disk) isLabelled() bool { return d.Tags[tagName(0)] != "" }

func (d Disk) labels() (backends.Labels, error) {
	if !d.isLabelled() {
		return backends.Labels{}, backends.ErrConflict.Errorf("the disk %s has none of Stowage's tags; it is left alone", d.ID)
	}
	var encoded strings.Builder
	for n := 0; d.Tags[tagName(n)] != ""; n++ {
		encoded.WriteString(d.Tags[tagName(n)])
	}
	text, err := tagEncoding.DecodeString(encoded.String())
	if err != nil {
		return backends.Labels{}, fmt.Errorf("the tags of disk %s are damaged: %w", d.ID, err)
	}
	return host.DecodeLabels("the tags of disk "+d.ID, string(text))
}

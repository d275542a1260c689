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

// TagPrefix starts the name of each of Stowage's tags.
const TagPrefix = "stowage-"

// A volume's labels are base32-encoded and split across the tags stowage-0, stowage-1 and so on. Each value has at most
// 63 lower-case letters and digits, which even the strictest cloud accepts.
const (
	tagLength = 63

	// aliasTag holds the key of a pre-provisioned disk's PV.
	aliasTag = "stowage-pv"
)

var tagEncoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

func tagName(n int) string { return TagPrefix + strconv.Itoa(n) }

// withLabels returns a copy of the old tags in which Stowage's hold text, the encoded labels. Other tags are kept.
func withLabels(old map[string]string, text string) map[string]string {
	tags := map[string]string{}
	maps.Copy(tags, old)
	for n := 0; tags[tagName(n)] != ""; n++ {
		delete(tags, tagName(n))
	}
	for n, part := range slices.Collect(slices.Chunk(tagEncoding.AppendEncode(nil, []byte(text)), tagLength)) {
		tags[tagName(n)] = string(part)
	}
	return tags
}

func (d Disk) isLabelled() bool { return d.Tags[tagName(0)] != "" }

func (d Disk) labels() (backends.Labels, error) {
	text, err := d.labelsText()
	if err != nil {
		return backends.Labels{}, err
	}
	return host.DecodeLabels(d.labelsLocation(), text)
}

func (d Disk) labelsLocation() string { return "the tags of disk " + d.ID }

func (d Disk) labelsText() (string, error) {
	if !d.isLabelled() {
		return "", backends.ErrConflict.Errorf("the disk %s has none of Stowage's tags; it is left alone", d.ID)
	}
	var encoded strings.Builder
	for n := 0; d.Tags[tagName(n)] != ""; n++ {
		encoded.WriteString(d.Tags[tagName(n)])
	}
	text, err := tagEncoding.DecodeString(encoded.String())
	if err != nil {
		return "", fmt.Errorf("%s are damaged: %w", d.labelsLocation(), err)
	}
	return string(text), nil
}

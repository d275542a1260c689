// Package backup keeps the files of volumes in a restic repository, by running restic.
//
// A backup is two of restic's snapshots, with the same tags but for the first. One has the
// volume's files at its top. The other, the record, is written only once restic has read
// all of them, and holds their supplement (see package archive). restic also saves a
// snapshot that lacks files, and to mark one afterwards needs the whole repository locked.
// So files with no record are no backup, whenever a call is killed.
package backup

import (
	"net/url"
	"strconv"
	"strings"
	"time"

	"stowage/backends"
)

const (
	filesTag  = "stowage"
	recordTag = "stowage-record"

	// format changes if an older driver must leave a backup alone.
	format = "1"

	supplementFile = "supplement.json"
)

// Backup is a whole one.
type Backup struct {
	// ID is that of restic's snapshot of the files. A volume with none has only a record, and so that one's.
	ID    string    `json:"id"`
	Taken time.Time `json:"taken"`

	// Node is empty for a volume of a shared pool.
	Pool   string `json:"pool"`
	Node   string `json:"node,omitempty"`
	Volume string `json:"volume"`
	Owner  string `json:"owner,omitempty"`
	Claim  string `json:"claim,omitempty"`

	Size   int64  `json:"size"`
	FSType string `json:"fsType,omitempty"`

	// Live is set if the files were read from the volume itself, and so are not of one instant.
	Live bool `json:"live"`

	// run is random, and pairs the two snapshots even in a copy of the repository.
	run string

	// instance tells the volume from an earlier one with its name.
	instance string

	bytesPerInode, entries, bytes int64
	isEmpty                       bool

	// hasWriters is set if a process had one of the files open for writing.
	hasWriters bool

	// recordID is empty for files that have no record.
	recordID string
}

// ShortID is as restic prints it.
func (b Backup) ShortID() string { return b.ID[:min(len(b.ID), 8)] }

// series is the same for the backups that retention weighs against each other.
type series struct{ pool, node, volume, instance, owner, claim string }

func (b Backup) series() series {
	return series{b.Pool, b.Node, b.Volume, b.instance, b.Owner, b.Claim}
}

// tag escapes its value, since restic splits tags at commas and trims them.
func tag(key, value string) string {
	return key + "=" + strings.ReplaceAll(url.PathEscape(value), "%2F", "/")
}

// tags returns the value of restic's --tag. Backups store these names, so they never change.
func (b Backup) tags(first string) string {
	tags := []string{first}
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	for _, pair := range [][2]string{
		{"format", format}, {"run", b.run}, {"taken", b.Taken.Format(time.RFC3339Nano)},
		{"pool", b.Pool}, {"node", b.Node}, {"volume", b.Volume}, {"instance", b.instance}, {"owner", b.Owner}, {"claim", b.Claim},
		{"size", number(b.Size)}, {"fsType", b.FSType}, {"bytesPerInode", number(b.bytesPerInode)},
		{"entries", number(b.entries)}, {"bytes", number(b.bytes)}, {"live", strconv.FormatBool(b.Live)}, {"empty", strconv.FormatBool(b.isEmpty)},
		{"writers", strconv.FormatBool(b.hasWriters)},
	} {
		if pair[1] != "" {
			tags = append(tags, tag(pair[0], pair[1]))
		}
	}
	return strings.Join(tags, ",")
}

// parseTags returns false for a snapshot that this version of Stowage has not written.
func parseTags(tags []string) (b Backup, ok bool) {
	values := map[string]string{}
	for _, tag := range tags {
		key, value, _ := strings.Cut(tag, "=")
		values[key], _ = url.PathUnescape(value)
	}
	number := func(key string) int64 {
		n, _ := strconv.ParseInt(values[key], 10, 64)
		return n
	}
	b = Backup{
		Pool: values["pool"], Node: values["node"], Volume: values["volume"], Owner: values["owner"], Claim: values["claim"],
		Size: number("size"), Live: values["live"] == "true", run: values["run"], instance: values["instance"],
		bytesPerInode: number("bytesPerInode"), entries: number("entries"), bytes: number("bytes"), isEmpty: values["empty"] == "true",
		hasWriters: values["writers"] == "true",
	}
	b.FSType, _ = backends.FSTypeOption.Parse(values["fsType"]) // empty for a directory
	var err error
	b.Taken, err = time.Parse(time.RFC3339Nano, values["taken"])
	return b, err == nil && values["format"] == format && b.run != "" && b.Volume != ""
}

// IsFuture reports whether a time is further ahead than nodes' clocks differ, and so comes from a wrong one.
func IsFuture(t, now time.Time) bool { return t.Unix() > now.Add(time.Hour).Unix() }

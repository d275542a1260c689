// Package backup stores the files of volumes in a restic repository, by running restic.
//
// A backup is two restic snapshots, whose tags differ only in the first. One holds the volume's files. The other, the
// record, holds their supplement (see package archive), and is written only after restic has read every file.
//
// The record is needed because restic also saves a snapshot when it could not read some files, and tagging a snapshot
// afterwards needs an exclusive lock on the repository. So files with no record do not count as a backup, and a call
// may be killed at any point.
//
// backup.go defines a backup and its tags. create.go, list.go, restore.go and prune.go are the commands, and table.go
// prints a list. repository.go and credentials.go find restic and open the repository. restic.go runs restic, and
// locks.go waits for its locks.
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

	// format is the version of a backup's layout. It changes when older drivers must ignore a backup.
	format = "1"

	supplementFile = "supplement.json"
)

// Backup describes one backup.
type Backup struct {
	// ID is the ID of the restic snapshot with the files. An empty volume has only a record, and then it is the
	// record's.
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

	// Live is set if the files were read from the volume itself, and so are not a point-in-time copy.
	Live bool `json:"live"`

	// run is a random ID that pairs the two snapshots, even in a copy of the repository, where their IDs differ.
	run string

	// instance distinguishes the volume from an earlier one with the same name.
	instance string

	bytesPerInode, entries, bytes int64
	isEmpty                       bool

	// hasWriters is set if a process had one of the files open for writing.
	hasWriters bool

	// recordID is the ID of the record's snapshot, or empty if there is none.
	recordID string
}

// ShortID returns the ID abbreviated as restic prints it.
func (b Backup) ShortID() string { return b.ID[:min(len(b.ID), 8)] }

// series identifies the backups of one volume. Retention rules apply to each series separately.
type series struct{ pool, node, volume, instance, owner, claim string }

func (b Backup) series() series {
	return series{b.Pool, b.Node, b.Volume, b.instance, b.Owner, b.Claim}
}

// tag returns KEY=VALUE with the value escaped, since restic splits tags at commas and trims them.
func tag(key, value string) string {
	return key + "=" + strings.ReplaceAll(url.PathEscape(value), "%2F", "/")
}

// tags returns the argument of restic's --tag. Backups store these names, so they must never change.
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

// parseTags is the inverse of tags. It reports false for a snapshot that is not Stowage's, or has another format.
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
	b.FSType, _ = backends.FSTypeOption.Parse(values["fsType"]) // empty if the volume is a directory
	var err error
	b.Taken, err = time.Parse(time.RFC3339Nano, values["taken"])
	return b, err == nil && values["format"] == format && b.run != "" && b.Volume != ""
}

// IsFuture reports whether t is further ahead of now than clock skew explains, and so came from a wrong clock.
func IsFuture(t, now time.Time) bool { return t.Unix() > now.Add(time.Hour).Unix() }

package backup

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A backup's description comes back from its tags, which restic splits at commas and trims.
func FuzzTags(f *testing.F) {
	f.Add("shop/orders", "node-a", "shop/orders", int64(1<<30), true)
	f.Add("a,format=2", " b ", "%2F=", int64(0), false)
	f.Fuzz(func(t *testing.T, volume, node, claim string, size int64, isLive bool) {
		want := Backup{Taken: time.Unix(1e9, 1).UTC(), Pool: "safe", Volume: volume, Node: node, Claim: claim, Size: size, Live: isLive, FSType: "xfs", run: "r"}
		tags := strings.Split(want.tags(filesTag), ",")
		for i := range tags {
			tags[i] = strings.TrimSpace(tags[i])
		}
		got, isOurs := parseTags(tags)
		require.Equal(t, volume != "", isOurs)
		require.Equal(t, want, got)
		require.NotContains(t, tags, recordTag)
	})
}

// Whatever restic lists, a backup counts only if its record is there, and so are its files unless it has none.
func FuzzSnapshotList(f *testing.F) {
	const shared = `"format=1","run=r","volume=a","taken=2026-01-01T00:00:00Z"`
	f.Add(`[{"id":"f","tags":["stowage",` + shared + `]},{"id":"r","tags":["stowage-record",` + shared + `,"empty=false"]}]`)
	f.Add(`[{"id":"r","tags":["stowage-record","empty=true",` + shared + `]},{"id":"x","tags":null}]`)
	f.Fuzz(func(t *testing.T, text string) {
		var listed []snapshot
		if json.Unmarshal([]byte(text), &listed) != nil {
			return
		}
		has := func(id, run string, isRecord bool) bool {
			return slices.ContainsFunc(listed, func(s snapshot) bool {
				b, isOurs := parseTags(s.Tags)
				return isOurs && s.ID == id && b.run == run && slices.Contains(s.Tags, recordTag) == isRecord
			})
		}
		complete, partial := pair(listed)
		require.LessOrEqual(t, len(complete)+len(partial), len(listed))
		for _, b := range complete {
			require.True(t, has(b.recordID, b.run, true) && (b.isEmpty || has(b.ID, b.run, false)), "%+v", b)
		}
	})
}

// What is made of restic's output does not depend on how a pipe has divided it.
func FuzzProgressOutput(f *testing.F) {
	f.Add([]byte(`{"message_type":"status","bytes_done":5}`+"\nnoise\n"+`{"message_type":"summary","snapshot_id":"ab","data_added":7}`+"\n{"), uint8(7))
	f.Fuzz(func(t *testing.T, output []byte, chunk uint8) {
		read := func(length int) (summary message, progress []int64) {
			writer := messages(&summary, func(done int64) { progress = append(progress, done) })
			for part := range slices.Chunk(output, length) {
				n, err := writer.Write(part)
				require.NoError(t, err)
				require.Len(t, part, n)
			}
			return summary, progress
		}
		wantSummary, wantProgress := read(len(output) + 1)
		summary, progress := read(int(chunk) + 1)
		require.Equal(t, wantSummary, summary)
		require.Equal(t, wantProgress, progress)
	})
}

// A quoted key in an envFile reaches restic as it is, and is removed from what restic says.
func FuzzEnvFile(f *testing.F) {
	f.Add("wJalr/K7+MDENG", false)
	f.Add(`a b#c $HOME \n`, true)
	f.Fuzz(func(t *testing.T, key string, hasComment bool) {
		if key == "" || strings.ContainsAny(key, "'\n\x00") {
			return
		}
		r, line := &Repository{}, "export SECRET_KEY='"+key+"'"
		if hasComment {
			line += " # it's ours"
		}
		require.NoError(t, r.addEnv("env", line+"\r\n"))
		require.Equal(t, []string{"SECRET_KEY=" + key}, r.env)
		require.NotContains(t, strings.ReplaceAll(r.redact("\x00"+key+"\x00"), "[secret]", "\x00"), key)
	})
}

package backup

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/driver/pool"
)

func TestRetentionCountsEachVolumesBackupsAndNotTheirAge(t *testing.T) {
	now := time.Date(2030, time.January, 16, 13, 0, 0, 0, time.UTC) // a Wednesday
	var all []Backup
	add := func(b Backup, taken time.Time) {
		b.Taken, b.run = taken, fmt.Sprint(len(all))
		b.ID = b.Volume + b.instance + b.Node + taken.Format(" 01-02 15")
		all = append(all, b)
	}
	add(Backup{Volume: "db", instance: "-gone"}, now.AddDate(-5, 0, 0))
	add(Backup{Volume: "db", Node: "-elsewhere"}, now.AddDate(-5, 0, 0))
	for hours := 30*24 + 1; hours > 0; hours -= 6 {
		add(Backup{Volume: "db"}, now.Add(-time.Duration(hours)*time.Hour))
	}
	add(Backup{Volume: "db"}, now.AddDate(1, 1, 0))

	removed := map[string]bool{}
	for _, b := range expired(all, pool.Keep{Last: 2, Daily: 3, Weekly: 3, Monthly: 2}, now) {
		removed[b.run] = true
	}
	var kept []string
	for _, b := range all {
		if !removed[b.run] {
			kept = append(kept, b.ID)
		}
	}
	require.Equal(t, []string{
		"db-gone 01-16 13", "db-elsewhere 01-16 13",
		"db 12-31 18", "db 01-06 18", "db 01-13 18", "db 01-14 18", "db 01-15 18", "db 01-16 06", "db 01-16 12",
		"db 02-16 13",
	}, kept)
	require.Empty(t, expired(all, pool.Keep{}, now))
}

func TestNoFormOfAPasswordIsRepeated(t *testing.T) {
	r := &Repository{secrets: passwordsIn("rest:https://me:p%40ss/word@host/repo")}
	require.NoError(t, r.addEnv("env", "\ufeff# keys\r\nexport AWS_SECRET_ACCESS_KEY='a $b'\r\nAWS_REGION = \"north\"\nHTTPS_PROXY=http://u:sesame@proxy\nEMPTY=\n"))
	require.Equal(t, []string{"AWS_SECRET_ACCESS_KEY=a $b", "AWS_REGION=north", "HTTPS_PROXY=http://u:sesame@proxy", "EMPTY="}, r.env)
	require.Equal(t, "[secret] [secret] [secret] [secret] [secret] [secret] north", r.redact("p%40ss/word p@ss/word p%40ss%2Fword p%40ss a $b sesame north"))
	for _, line := range []string{"sesame", "KEY: sesame", `KEY="sesame`, "RESTIC_PASSWORD=sesame"} {
		err := r.addEnv("env", "\n"+line)
		require.ErrorContains(t, err, "line 2 of env")
		require.NotContains(t, err.Error(), "sesame")
	}
}

func TestABackupFromTheFutureIsNotTakenForTheNewest(t *testing.T) {
	_, err := Newest([]Backup{{ID: "today", Taken: time.Now()}, {ID: "ahead", Taken: time.Now().AddDate(0, 1, 0)}}, "volume data")
	require.ErrorContains(t, err, "choose one with --id")
}

func TestACommentIsNoPartOfAValue(t *testing.T) {
	r := &Repository{}
	require.NoError(t, r.addEnv("env", "A=abc # prod\nB='a #b' # prod\nC=a#b\nD= # none\nE=\"a\" # \"b\""))
	require.Equal(t, []string{"A=abc", "B=a #b", "C=a#b", "D=", "E=a"}, r.env)
}

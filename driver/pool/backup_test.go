package pool_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/driver/pool"
)

func TestTheBackupSection(t *testing.T) {
	const start = "name: a\nbackend: image\nbackup:\n"
	p, err := pool.Parse([]byte(start + "  repository: s3:https://s3.example/a\n  passwordfile: word\n  envFile: /etc/env\n  every: 6h\n  keep: {last: 4, weekly: '2'}\n"))
	require.NoError(t, err)
	require.Equal(t, &pool.Backup{Repository: "s3:https://s3.example/a", PasswordFile: "word", EnvFile: "/etc/env", Every: 6 * time.Hour, Keep: pool.Keep{Last: 4, Weekly: 2}}, p.Backup)

	const least = "  repository: /a\n  passwordFile: b\n"
	for text, cause := range map[string]string{
		"  repository: /a":  "needs passwordFile",
		"  passwordFile: b": "needs repository",
		"  repository: https://u:hunter2@h/\n  passwordFile: b": "line 4: repository: it must be",
		"  repository: local:a\n  passwordFile: b":              "absolute",
		"  repository: /a\n  passwordFile: ../hunter2":          "line 5: passwordFile",
		least + "  password: hunter2":                           `"passwordFile"`,
		least + "  every: 1d":                                   "24h for a day",
		least + "  every: 0s":                                   "10s or more",
		least + "  keep: 7":                                     "{last: 4, daily: 7}",
		least + "  keep: {last: 0}":                             "would keep nothing",
		least + "  keep: {last: -1}":                            "number of backups",
		least + "  keep: {dayly: 1}":                            `"daily"`,
	} {
		_, err := pool.Parse([]byte(start + text))
		require.ErrorContains(t, err, cause, text)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

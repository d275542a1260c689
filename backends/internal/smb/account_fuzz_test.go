package smb

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
)

// A Secret's values survive being kept as a credentials file, and none of them can add an option to the mount.
func FuzzSecret(f *testing.F) {
	f.Add(`CORP\ann`, " a,b=c \r\n", "")
	f.Add("ann", ",uid=0", "corp")
	f.Fuzz(func(t *testing.T, user, password, domain string) {
		packed, err := packSecret(backends.Secrets{"username": []byte(user), "password": []byte(password), "domain": []byte(domain)})
		if err != nil {
			return
		}
		kept := parseCredentials(packed[keptSecret])
		require.True(t, kept == account{oneLine([]byte(user)), oneLine([]byte(domain)), oneLine([]byte(password))})
		checked, err := kept.checked()
		if err != nil {
			return
		}
		for _, option := range checked.options() {
			if strings.HasPrefix(option, "password=") {
				option = strings.ReplaceAll(option, ",,", "") // to the kernel, that is one comma of the password
			}
			require.NotContains(t, option, ",")
		}
	})
}

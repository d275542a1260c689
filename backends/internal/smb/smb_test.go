package smb

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
)

func check(t *testing.T, setting, text string) (string, error) {
	option, err := Kind().Options.Find(setting)
	require.NoError(t, err)
	return option.Check(text)
}

func TestSettingsAreTakenAsPeopleTypeThem(t *testing.T) {
	for _, c := range [][3]string{
		{"server", "//files", "files"}, {"server", `\\files.example\`, "files.example"}, {"server", "smb://192.0.2.1/", "192.0.2.1"},
		{"server", "[2001:db8::1]", "2001:db8::1"}, {"share", "/Team Files$/", "Team Files$"}, {"share", "a,b", "a,b"},
		{"path", `\apps\\kube\.`, "apps/kube"}, {"path", "/", ""}, {"user", `SHOP\app`, `SHOP\app`},
		{"mountOptions", "file_mode=660", "file_mode=0660"}, {"mountOptions", "vers=3.0", "vers=3.0"}, {"mountOptions", "uid=www-data", "uid=www-data"},
	} {
		got, err := check(t, c[0], c[1])
		require.NoError(t, err, c)
		require.Equal(t, c[2], got)
	}
}

func TestBadSettingsAreRefusedWithTheCause(t *testing.T) {
	for _, c := range [][3]string{
		{"server", "//files/kube", "settings share and path"}, {"server", "files:445", "port="}, {"server", "[::1]:445", "port="}, {"server", "a,ip=b", "letters"},
		{"share", "//files/kube", "more than a share"}, {"path", "a/../b", `".."`}, {"path", `C:\data`, "none of"},
		{"user", "app%hunter2", "none of"}, {"user", "app,password=hunter2", "none of"},
		{"mountOptions", "password=hunter2", "passwordFile"}, {"mountOptions", "password2=hunter2", "not one of"}, {"mountOptions", "soft", "cached writes"},
		{"mountOptions", "cache=loose", "strict, none"}, {"mountOptions", "sec=krb5", "ntlmssp"}, {"mountOptions", "nostrictsync", "not one of"},
		{"mountOptions", "uid=1,soft", "letters"}, {"mountOptions", "dir_mode=0778", "octal"},
	} {
		_, err := check(t, c[0], c[1])
		require.ErrorContains(t, err, c[2], c)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

// newShare writes the settings that name files to files.
func newShare(t *testing.T, settings backends.Values, secrets backends.Secrets) (share, error) {
	c := backends.Config{Dir: t.TempDir(), Settings: settings}
	for _, setting := range []string{"passwordFile", "credentialsFile"} {
		if content, given := settings[setting]; given {
			settings[setting] = filepath.Join(c.Dir, setting)
			require.NoError(t, os.WriteFile(settings[setting], []byte(content), 0o600))
		}
	}
	var err error
	c.Secrets, err = packSecret(secrets)
	return share{Config: c, states: nodestate.New(c, keptSecret, "")}, err
}

func TestAccounts(t *testing.T) {
	for name, c := range map[string]struct {
		settings backends.Values
		secrets  backends.Secrets
		want     account
		refusal  string
	}{
		"guest":        {},
		"from Notepad": {settings: backends.Values{"credentialsFile": "\ufeffusername=app\r\n# ours\r\npassword= a=b \r\ndomain=SHOP\r\n"}, want: account{"app", "SHOP", " a=b "}},
		"of smbclient": {settings: backends.Values{"credentialsFile": "username = app\npassword = hunter2"}, want: account{"app", "", "hunter2"}},
		"overridden":   {settings: backends.Values{"credentialsFile": "user=a\npass=b", "user": `SHOP\\app`, "passwordFile": "hunter2\r\n"}, want: account{"app", "SHOP", "hunter2"}},
		"workgroup":    {settings: backends.Values{"user": "app@SHOP"}, want: account{user: "app", domain: "SHOP"}},
		"principal":    {settings: backends.Values{"user": "app@shop.example"}, want: account{user: "app@shop.example"}},
		"Secret":       {settings: backends.Values{"user": "app", "passwordFile": "other"}, secrets: backends.Secrets{"password": []byte("hunter2\r")}, want: account{"app", "", "hunter2"}},

		"no user":        {settings: backends.Values{"passwordFile": "hunter2"}, refusal: "no user"},
		"bare password":  {settings: backends.Values{"credentialsFile": "hunter2"}, refusal: "username=NAME"},
		"empty file":     {settings: backends.Values{"credentialsFile": ""}, refusal: "username=NAME"},
		"two lines":      {settings: backends.Values{"user": "app", "passwordFile": "hunter2\nmore"}, refusal: "one line"},
		"UTF-16":         {settings: backends.Values{"user": "app", "passwordFile": "\xff\xfea\x00"}, refusal: "UTF-8"},
		"other keys":     {secrets: backends.Secrets{"key": []byte("hunter2")}, refusal: "neither of the keys"},
		"option in user": {secrets: backends.Secrets{"username": []byte("app,uid=0")}, refusal: "none of"},
		"line in Secret": {secrets: backends.Secrets{"username": []byte("app"), "password": []byte("hunter2\ndomain=x")}, refusal: "more than one line"},
	} {
		t.Run(name, func(t *testing.T) {
			var got account
			s, err := newShare(t, c.settings, c.secrets)
			if err == nil {
				got, err = s.account("")
			}
			if c.refusal == "" {
				require.NoError(t, err)
				require.Equal(t, c.want, got)
				return
			}
			require.ErrorIs(t, err, backends.ErrInvalid)
			require.ErrorContains(t, err, c.refusal)
			require.NotContains(t, err.Error(), "hunter2")
		})
	}
}

func TestAClientsNameFollowsTheUserAndNotThePassword(t *testing.T) {
	nameFor := func(user, password string) string {
		s, err := newShare(t, backends.Values{"server": "files", "user": user, "passwordFile": password}, nil)
		require.NoError(t, err)
		places, err := s.Locate("key", "kube/old")
		require.NoError(t, err)
		return places[0].Name
	}
	require.Equal(t, nameFor(`SHOP\app`, "one"), nameFor(`SHOP\app`, "two"), "the mount table must give nothing to guess against")
	require.NotEqual(t, nameFor(`SHOP\app`, "one"), nameFor(`LAB\app`, "one"))
}

func TestExistingStaysOnThePoolsServer(t *testing.T) {
	for _, existing := range []string{"/", "kube/../other", "//other/kube", `\\other\kube`, "kube\n"} {
		_, err := share{}.Locate("key", existing)
		require.ErrorIs(t, err, backends.ErrInvalid, existing)
	}
}

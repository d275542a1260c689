package nfs

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
)

func TestServersAreTakenAsPeopleWriteThem(t *testing.T) {
	for text, source := range map[string]string{"files.example.com": "files.example.com:/a", "10.0.0.5": "10.0.0.5:/a", "fd00::5": "[fd00::5]:/a", "[FD00:0::5]": "[fd00::5]:/a"} {
		server, err := parseServer(text)
		require.NoError(t, err)
		require.Equal(t, source, filesystem{server: server}.place("/a").Share)
	}
	for text, cause := range map[string]string{"files:/kube": "setting path", "files:2049": "port=", "nfs://files": "setting path", "-o": "not start with", "a,b": "letters", "": "letters"} {
		_, err := parseServer(text)
		require.ErrorContains(t, err, cause, text)
	}
}

func TestPathsAreAbsoluteAndHaveOneSpelling(t *testing.T) {
	for text, want := range map[string]string{"/": "/", "/srv//kube/": "/srv/kube", "/My Files,old": "/My Files,old"} {
		path, err := parsePath(text)
		require.NoError(t, err)
		require.Equal(t, want, path)
	}
	for _, text := range []string{"", "kube", "files:/kube", "/srv/../etc", "/a\nb"} {
		_, err := filesystem{}.Locate("key", text)
		require.ErrorIs(t, err, backends.ErrInvalid, text)
	}
}

func TestMountOptionsThatCouldLoseDataAreRefused(t *testing.T) {
	for text, cause := range map[string]string{
		"soft": "drops cached writes", "softerr": "drops cached writes", "proto=udp": "corrupt", "bg": "before anything is mounted", "nfsvers=2": "large files",
		"suid": "not one of", "timeo=1,soft": "letters", "addr=10.0.0.6": "not one of",
	} {
		_, err := parseMountOption(text)
		require.ErrorContains(t, err, cause, text)
	}
	for option, mayProvision := range map[string]bool{"nfsvers=4.1": true, "local_lock=none": true, "nolock": false, "local_lock=posix": false, "nocto": false, "ro": false} {
		_, err := parseMountOption(option)
		require.NoError(t, err)
		_, err = newBackend(backends.Config{Settings: backends.Values{"server": "files", "mountOptions": "hard," + option}})
		require.NoError(t, err)
		_, err = newBackend(backends.Config{Settings: backends.Values{"server": "files", "path": "/kube", "mountOptions": "hard," + option}})
		require.Equal(t, mayProvision, err == nil, "%s: %v", option, err)
	}
}

package adopt

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stowage/backends"
)

// cifsDriver says where a FlexVolume driver for CIFS finds what it passes to mount.cifs.
type cifsDriver struct {
	pathOption, optionsOption string

	// secretKeys are those that it reads, as the arguments of a template's eq.
	secretKeys string
}

var cifsDrivers = map[string]cifsDriver{
	"fstab/cifs":        {"networkPath", "mountOptions", `"username" "password"`},
	"microsoft.com/smb": {"source", "mountoptions", `"username" "password" "domain"`},
}

// cifsCredentials prints a Secret as a credentials file of mount.cifs.
const cifsCredentials = `'go-template={{range $k, $v := .data}}{{if eq $k %s}}{{$k}}={{base64decode $v}}{{"\n"}}{{end}}{{end}}'`

// cifsSynonyms has mount.cifs's other names for options.
var cifsSynonyms = map[string]string{
	"username": "user", "pass": "password", "dom": "domain", "workgroup": "domain", "cred": "credentials",
	"addr": "ip", "nolock": "nobrl", "fmask": "file_mode", "dmask": "dir_mode", "dirm": "dir_mode", "dirmode": "dir_mode",
}

func isCIFS(v *corev1.FlexPersistentVolumeSource) bool {
	return v != nil && cifsDrivers[v.Driver] != cifsDriver{}
}

func cifsSource(v *corev1.FlexPersistentVolumeSource, claimNamespace string) (source, error) {
	driver := cifsDrivers[v.Driver]
	s := source{backend: "smb", readOnly: v.ReadOnly}
	unc := strings.ReplaceAll(v.Options[driver.pathOption], `\`, "/")
	parts := strings.FieldsFunc(unc, func(r rune) bool { return r == '/' })
	if !strings.HasPrefix(unc, "//") || len(parts) < 2 || slices.Contains(parts, "..") {
		return s, backends.ErrInvalid.Errorf("its option %s is %s, not //SERVER/SHARE or //SERVER/SHARE/DIRECTORY", driver.pathOption, backends.Quote(v.Options[driver.pathOption]))
	}
	s.existing, s.settings = strings.Join(parts[1:], "/"), [][2]string{{"server", quoted(strings.ToLower(parts[0]))}}
	for _, key := range []string{"mountOptions", "mountoptions"} {
		if key != driver.optionsOption && v.Options[key] != "" {
			s.notes = append(s.notes, fmt.Sprintf("its option %s is left out, since %s reads only %s", key, v.Driver, driver.optionsOption))
		}
	}
	options, signIn := parseCIFSOptions(v.Options[driver.optionsOption])
	if v.ReadOnly && !slices.Contains(options, "ro") {
		s.notes = append(s.notes, ignoredReadOnly)
	}
	if _, guest := signIn["guest"]; !guest {
		if v.SecretRef != nil && signIn["credentials"] == "" {
			s.secret = newSecret(v.SecretRef, claimNamespace, "credentials", fmt.Sprintf(cifsCredentials, driver.secretKeys))
			s.secret.hasUser, signIn["credentials"] = true, s.secret.file
		}
		s.takeSignIn(signIn)
	}
	err := s.takeOptions(options, "a PV's source cannot be edited, so write a PV without it, and adopt that")
	return s, err
}

// parseCIFSOptions separates the options that say who signs in, which are settings of the pool, from the others.
func parseCIFSOptions(list string) (options []string, signIn map[string]string) {
	signIn = map[string]string{}
	// A doubled comma is part of a password, none of which may be taken for an option and shown.
	if strings.Contains(list, "pass") {
		list = strings.ReplaceAll(list, ",,", "")
	}
	for _, option := range splitOptions(list) {
		name, value, hasValue := strings.Cut(option, "=")
		if usual, ok := cifsSynonyms[name]; ok {
			name = usual
		}
		if mode, err := strconv.ParseUint(value, 0, 12); err == nil && strings.HasSuffix(name, "_mode") {
			value = fmt.Sprintf("0%o", mode) // the kernel took one with no leading zero for decimal
		}
		switch {
		case name == "guest", option == "sec=none":
			signIn["guest"] = ""
		case name == "user", name == "password", name == "domain", name == "credentials":
			signIn[name] = value
		case hasValue:
			options = append(options, name+"="+value)
		default:
			options = append(options, name)
		}
	}
	return options, signIn
}

// takeSignIn relies on the settings overriding the credentials file, as the mount options overrode the Secret.
func (s *source) takeSignIn(signIn map[string]string) {
	for _, names := range [][2]string{{"credentials", "credentialsFile"}, {"user", "user"}, {"domain", "domain"}} {
		if value := signIn[names[0]]; value != "" {
			s.settings = append(s.settings, [2]string{names[1], quoted(value)})
		}
	}
	if signIn["password"] != "" {
		s.settings = append(s.settings, [2]string{"passwordFile", "password"})
		s.todo = "put the password from the PV's mount options in the pool's Secret, under the key password"
	}
}

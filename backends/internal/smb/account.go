package smb

import (
	"cmp"
	"fmt"
	"strings"

	"stowage/backends"
)

// account is who signs in. With no user it is an anonymous guest.
type account struct{ user, domain, password string }

// keptSecret is the one key under which a call's whole Secret is kept for later calls.
const keptSecret = "credentials"

// packSecret turns a call's Secret into the text of a credentials file.
func packSecret(secrets backends.Secrets) (backends.Secrets, error) {
	if len(secrets) == 0 {
		return nil, nil
	}
	if secrets["username"] == nil && secrets["password"] == nil {
		return nil, backends.ErrInvalid.Errorf(`the volume's Secret has neither of the keys "username" and "password"; add them, or remove secretRef`)
	}
	var text []byte
	for _, key := range []string{"username", "password", "domain"} {
		value := oneLine(secrets[key])
		if strings.Contains(value, "\n") {
			return nil, backends.ErrInvalid.Errorf("the key %q of the volume's Secret has more than one line", key)
		}
		text = fmt.Appendf(text, "%s=%s\n", key, value)
	}
	return backends.Secrets{keptSecret: text}, nil
}

// oneLine drops what editors add to a file. Spaces stay, since a password may start or end with one.
func oneLine(content []byte) string {
	const byteOrderMark = "\ufeff"
	return strings.TrimRight(strings.TrimPrefix(string(content), byteOrderMark), "\r\n")
}

// parseCredentials reads the format of mount.cifs, and passes over other lines as that does.
func parseCredentials(content []byte) (a account) {
	for line := range strings.Lines(oneLine(content)) {
		key, value, _ := strings.Cut(strings.TrimRight(line, "\r\n"), "=")
		if strings.HasSuffix(key, " ") {
			value = strings.TrimLeft(value, " ") // smbclient's files have spaces around the sign
		}
		switch strings.ToLower(strings.TrimSpace(key)) {
		case "username", "user":
			a.user = value
		case "password", "pass":
			a.password = value
		case "domain", "dom":
			a.domain = value
		}
	}
	return a
}

// account returns this call's Secret, or else the one with which the volume that has this key was opened, or else the pool's account.
func (s share) account(key string) (account, error) {
	secret, err := s.states.Credential(key)
	if err != nil {
		return account{}, err
	}
	if secret == nil {
		return s.poolAccount()
	}
	a := parseCredentials(secret)
	return account{cmp.Or(a.user, s.Settings["user"]), cmp.Or(a.domain, s.Settings["domain"]), a.password}.checked()
}

func (s share) poolAccount() (account, error) {
	content, err := s.states.ReadSetting("credentialsFile")
	if err != nil {
		return account{}, err
	}
	a := parseCredentials(content)
	a.user, a.domain = cmp.Or(s.Settings["user"], a.user), cmp.Or(s.Settings["domain"], a.domain)
	if content != nil && a.user == "" {
		return account{}, backends.ErrInvalid.Errorf("the pool's credentialsFile has no line username=NAME; add one, and save the file as UTF-8")
	}
	password, err := s.states.ReadSetting("passwordFile")
	if err != nil {
		return account{}, err
	}
	if password != nil {
		a.password = oneLine(password)
	}
	return a.checked()
}

// checked separates DOMAIN\USER and USER@WORKGROUP, which the kernel would send as one name.
// A name such as USER@example.com stays whole, since that is how a domain's servers know it.
func (a account) checked() (_ account, err error) {
	if domain, user, found := strings.Cut(withSlashes(a.user), "/"); found {
		a.domain, a.user = domain, strings.TrimPrefix(user, "/") // the backslash is often doubled
	} else if user, domain, found := strings.Cut(a.user, "@"); found && a.domain == "" && !strings.Contains(domain, ".") {
		a.domain, a.user = domain, user
	}
	for _, name := range []*string{&a.user, &a.domain} {
		if *name, err = parseAccountName(*name); err != nil {
			return account{}, backends.ErrInvalid.Errorf("%w", err)
		}
	}
	const maxPassword = 512 // the kernel's limit
	switch {
	case a.user == "" && a.password != "":
		return account{}, backends.ErrInvalid.Errorf("there is a password but no user; add the setting user, or the key username to the Secret")
	case len(a.password) > maxPassword || !isPlainText(a.password):
		return account{}, backends.ErrInvalid.Errorf("the password must be one line of UTF-8, of up to %d bytes", maxPassword)
	}
	return a, nil
}

// options must come last among a mount's, because the password may end in a comma.
func (a account) options() []string {
	if a.user == "" {
		return []string{"sec=none"}
	}
	options := []string{"username=" + a.user}
	if a.domain != "" {
		options = append(options, "domain="+a.domain)
	}
	if a.password != "" {
		options = append(options, "password="+strings.ReplaceAll(a.password, ",", ",,"))
	}
	return options
}

// String is for messages, and leaves out the password.
func (a account) String() string {
	if a.user == "" {
		return "a guest"
	}
	return "the user " + strings.TrimPrefix(a.domain+`\`+a.user, `\`)
}

package backup

import (
	"bytes"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stowage/backends"
)

// readCredentials puts the credentials in restic's environment, which, unlike its arguments, only root can read.
func (r *Repository) readCredentials() error {
	settings := r.pool.Backup
	passwordFile, password, err := r.readCredential("passwordFile", settings.PasswordFile)
	if err != nil {
		return err
	}
	if len(bytes.TrimSpace(password)) == 0 {
		return backends.ErrInvalid.Errorf("the passwordFile, %s, is empty", passwordFile)
	}
	r.env = append(r.env, "RESTIC_REPOSITORY="+settings.Repository, "RESTIC_PASSWORD_FILE="+passwordFile)
	if r.dir != "" {
		r.env = append(r.env, "RESTIC_CACHE_DIR="+filepath.Join(r.dir, "cache"))
	}
	r.secrets = passwordsIn(settings.Repository)
	if settings.EnvFile == "" {
		return nil
	}
	envFile, text, err := r.readCredential("envFile", settings.EnvFile)
	if err != nil {
		return err
	}
	return r.addEnv(envFile, string(text))
}

// readCredential reads a credential file. Its error omits a relative name, in case someone has put the secret itself in
// the setting.
func (r *Repository) readCredential(key, name string) (path string, content []byte, err error) {
	dir := filepath.Join(r.pool.Dir(), backends.CredentialsDir)
	path, shown := filepath.Join(dir, name), "in "+dir
	if filepath.IsAbs(name) {
		path, shown = name, "at "+name
	}
	content, err = os.ReadFile(path)
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return "", nil, backends.ErrUnavailable.Errorf("the file that backup.%s names cannot be read %s: %w", key, shown, cause.Err)
	}
	return path, content, err
}

// addEnv adds the assignments in an envFile. It accepts a shell's quotes and comments, but expands nothing.
func (r *Repository) addEnv(file, text string) error {
	assignment := regexp.MustCompile(`^(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*?(?:"(.*?)"|'(.*?)'|([^"'\s].*?)??)(?:\s+#.*)?$`)
	isSecret := regexp.MustCompile(`(?i)KEY|SECRET|PASS|TOKEN|SAS`)
	for i, line := range strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		parts := assignment.FindStringSubmatch(line)
		if parts == nil || strings.Contains(line, "\x00") {
			return backends.ErrInvalid.Errorf("line %d of %s is not NAME=VALUE", i+1, file)
		}
		name, value := parts[1], parts[2]+parts[3]+parts[4]
		if strings.HasPrefix(name, "RESTIC_REPOSITORY") || strings.HasPrefix(name, "RESTIC_PASSWORD") {
			return backends.ErrInvalid.Errorf("line %d of %s sets %s; remove it, since repository and passwordFile in pool.yaml say that", i+1, file, name)
		}
		r.env, r.secrets = append(r.env, name+"="+value), append(r.secrets, passwordsIn(value)...)
		if isSecret.MatchString(name) && value != "" {
			r.secrets = append(r.secrets, value)
		}
	}
	return nil
}

// passwordsIn returns a URL's password and query, in every form in which a message might contain them. The URL need not
// be valid.
func passwordsIn(address string) (forms []string) {
	_, rest, _ := strings.Cut(address, "://")
	_, password, _ := strings.Cut(rest[:max(strings.LastIndex(rest, "@"), 0)], ":")
	_, query, _ := strings.Cut(rest, "?")
	plain, _ := url.PathUnescape(password)
	forms = []string{password, plain, strings.TrimPrefix(url.UserPassword("", plain).String(), ":"), query}
	// A URL parser that stops at one of these characters quotes the part before it in its error.
	if i := strings.IndexAny(password, "/?#"); i >= 0 {
		forms = append(forms, password[:i])
	}
	return slices.DeleteFunc(forms, func(form string) bool { return form == "" })
}

// redact replaces the secrets in text. All of restic's error output goes through it.
func (r *Repository) redact(text string) string {
	for _, secret := range slices.SortedFunc(slices.Values(r.secrets), func(a, b string) int { return len(b) - len(a) }) {
		text = strings.ReplaceAll(text, secret, "[secret]")
	}
	return text
}

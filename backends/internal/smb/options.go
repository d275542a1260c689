package smb

import (
	"fmt"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/clientoption"
)

// The mount options that a pool may have. The kernel's others could lose writes, or change who signs in.
const (
	// connectionOptions say how to reach the server, so every client needs them.
	connectionOptions = "vers port ip sec seal sign iocharset nodfs domainauto serverino noserverino unix nounix"

	// volumeOptions say what pods see, and how much is cached for them.
	volumeOptions = "uid gid forceuid forcegid noforceuid noforcegid file_mode dir_mode perm noperm dynperm setuids nosetuids " +
		"cifsacl modefromsid idsfromsid acl noacl user_xattr nouser_xattr context mfsymlinks sfu mapchars nomapchars mapposix nomapposix nocase " +
		"brl nobrl cache actimeo acregmax acdirmax closetimeo nolease nohandlecache rsize wsize bsize rasize " +
		"hard nosharesock echo_interval multichannel max_channels persistenthandles resilienthandles handletimeout"
)

func parseMountOption(text string) (string, error) {
	name, value, _ := strings.Cut(text, "=")
	switch name {
	case "user", "username", "pass", "password", "domain", "credentials", "guest":
		return "", fmt.Errorf("%s is not a mount option here; use the settings user, domain, passwordFile or credentialsFile, or none of them for a guest", name)
	case "soft":
		return "", fmt.Errorf("%s would drop cached writes when the server is away for ten seconds; remove it", name)
	case "sec":
		return oneOf(name, value, "ntlmssp", "ntlmsspi", "ntlmv2", "ntlmv2i")
	case "cache":
		return oneOf(name, value, "strict", "none")
	case "vers":
		return oneOf(name, value, "default", "1.0", "2.0", "2.1", "3", "3.0", "3.02", "3.0.2", "3.11", "3.1.1")
	case "file_mode", "dir_mode":
		// The kernel would take 755 for a decimal number.
		mode, err := strconv.ParseUint(value, 8, 12)
		if err != nil {
			return "", fmt.Errorf("%s is not a mode in octal, such as %s=0770", backends.Quote(text), name)
		}
		return fmt.Sprintf("%s=0%o", name, mode), nil
	}
	return clientoption.Named(strings.Fields(connectionOptions + " " + volumeOptions)...)(text)
}

func oneOf(name, value string, values ...string) (string, error) {
	value, err := backends.OneOf(values...)(value)
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return name + "=" + value, nil
}

// privateOptions are for the client through which one call reads and changes the pool's own files. It caches
// nothing and its locks reach the server, whatever pods are given. Without leases, a closed file is closed
// at the server too, where it would otherwise keep other nodes from renaming it.
func privateOptions(pool []string) []string {
	options := []string{"soft", "nolease", "actimeo=0", "noperm"}
	for _, option := range pool {
		if name, _, _ := strings.Cut(option, "="); slices.Contains(strings.Fields(connectionOptions), name) {
			options = append(options, option)
		}
	}
	return options
}

// podOptions are for the client of a volume. Of two options with one name, the kernel takes the later.
func podOptions(pool []string, isExisting bool) ([]string, error) {
	// The kernel's default is soft, which gives up cached writes after ten seconds without the server.
	options := []string{"hard"}
	if !isExisting {
		// As on the other backends, any user may write to a new volume. Existing storage looks as mount.cifs shows it.
		options = append(options, "file_mode=0777", "dir_mode=0777")
	}
	for _, option := range pool {
		if name, value, _ := strings.Cut(option, "="); name == "uid" || name == "gid" {
			id, err := numericID(name, value)
			if err != nil {
				return nil, backends.ErrInvalid.Errorf("mountOptions: %s: %w on this node; use a number", option, err)
			}
			option = name + "=" + id
		}
		options = append(options, option)
	}
	return options, nil
}

// numericID looks up the name of a user or a group, as mount.cifs does. The kernel takes only numbers.
func numericID(kind, value string) (string, error) {
	if _, err := strconv.ParseUint(value, 10, 32); err == nil {
		return value, nil
	}
	if kind == "gid" {
		group, err := user.LookupGroup(value)
		if err != nil {
			return "", err
		}
		return group.Gid, nil
	}
	account, err := user.Lookup(value)
	if err != nil {
		return "", err
	}
	return account.Uid, nil
}

// Package quobyte is the backend for Quobyte. It manages volumes through the JSON-RPC API, and mounts them through one
// client for each pool on each node.
package quobyte

import (
	"fmt"
	"net"
	"net/netip"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

var (
	userOption   = backends.Option{Name: "user", Scope: backends.ClassScope, Default: "root", Parse: backends.Word("-_.@"), Help: "The owner of a new volume's top directory"}
	groupOption  = backends.Option{Name: "group", Scope: backends.ClassScope, Default: "root", Parse: backends.Word("-_.@"), Help: "Its group"}
	tenantOption = backends.Option{Name: "quobyteTenant", Scope: backends.ClassScope, Default: "DEFAULT", Help: "The tenant, by name or UUID"}
	configOption = backends.Option{Name: "quobyteConfig", Scope: backends.ClassScope, Default: "BASE", Help: "The volume configuration, which Quobyte 3 and later ignore"}
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name: "quobyte", Summary: "A Quobyte volume under a quota, on any number of nodes at once",
		Reach: backends.ManyNodes, EnforcesSize: true, KeepsOwnership: true, NeedsNetwork: true, New: newBackend,
		Options: backends.Options{
			{Name: "registry", Scope: backends.PoolScope, Locates: true, Required: true, List: true, Parse: parseRegistry, Help: "The registries, each as HOST:PORT"},
			{Name: "apiServer", Scope: backends.PoolScope, Locates: true, Parse: remote.ParseURL, Help: "The API's URL. Without it the pool serves only existing storage"},
			{Name: "apiUser", Scope: backends.PoolScope, Default: "admin", Help: "The user to log in as"},
			{Name: "passwordFile", Scope: backends.PoolScope, Help: "A file with the password"},
			remote.CAFileOption,
			backends.RecursiveFSGroupOption,
			userOption, groupOption, tenantOption, configOption,
			{Name: "createQuota", Scope: backends.ClassScope, Default: "true", Parse: backends.ParseBool, Help: "Hold the volume to its size"},
			backends.ModeOption,
			backends.SameAs("registry", "registry"),
			backends.InTree("quobyteAPIServer", "Accepted if it agrees with the setting apiServer", checkAPIServer),
			backends.ReplacedBy("adminSecretName", "passwordFile"),
			backends.ReplacedBy("adminSecretNamespace", "passwordFile"),
		},
	}
}

func checkAPIServer(value string, settings backends.Values) error {
	if url, err := remote.ParseURL(value); err == nil && strings.TrimSuffix(url, "/") == strings.TrimSuffix(settings["apiServer"], "/") {
		return nil
	}
	return backends.Disagrees(value, "apiServer", settings)
}

// parseRegistry accepts only HOST:PORT, so that mount.quobyte cannot take the value for a flag, a volume or two
// addresses.
func parseRegistry(text string) (string, error) {
	name, port, splitErr := net.SplitHostPort(text)
	_, nameErr := backends.Word("-._")(name)
	if address, err := netip.ParseAddr(name); err == nil && address.Zone() == "" {
		nameErr = nil
	}
	port, portErr := backends.Between(1, 65535)(port)
	if splitErr != nil || nameErr != nil || portErr != nil {
		return "", fmt.Errorf("%s is not HOST:PORT; give several as a list, such as [one:7861, two:7861]", backends.Quote(text))
	}
	return net.JoinHostPort(name, port), nil
}

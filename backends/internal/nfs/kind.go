package nfs

import (
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
	"unicode"

	"stowage/backends"
	"stowage/backends/internal/clientoption"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:           name,
		Summary:        "A directory of an NFS export, on any number of nodes at once. Its size is not enforced",
		Reach:          backends.ManyNodes,
		KeepsOwnership: true,
		NeedsNetwork:   true,
		Options: backends.Options{
			{Name: "server", Scope: backends.PoolScope, Locates: true, Required: true, Parse: parseServer, Help: "The server's name, or its IPv4 or IPv6 address"},
			{
				Name: "path", Scope: backends.PoolScope, Locates: true, Parse: parsePath,
				Help: "The export, or a directory in it, to provision in. Without it the pool serves only existing storage",
			},
			{Name: "mountOptions", Scope: backends.PoolScope, List: true, Parse: parseMountOption, Help: "Options of the NFS client, such as vers=4.1 or nconnect=4"},
			backends.RecursiveFSGroupOption,
			backends.ModeOption,
		},
		New: newBackend,
	}
}

// parseServer returns an IPv6 address without its brackets.
func parseServer(text string) (string, error) {
	bare := strings.TrimSuffix(strings.TrimPrefix(text, "["), "]")
	if address, err := netip.ParseAddr(bare); err == nil && address.Zone() == "" {
		return address.String(), nil
	}
	if strings.ContainsAny(text, ":/") {
		return "", fmt.Errorf("%s is not a name or an address alone; a path goes in the setting path, and a port in mountOptions, as port=2049", backends.Quote(text))
	}
	return backends.Word("-_.")(text)
}

func parsePath(text string) (string, error) {
	const longest = 1024 // the limit of version 3's mount protocol
	if !path.IsAbs(text) || len(text) > longest || strings.ContainsFunc(text, unicode.IsControl) || slices.Contains(strings.Split(text, "/"), "..") {
		return "", fmt.Errorf("%s is not a path on the server, such as /srv/kube: it must start with a slash, and have no \"..\"", backends.Quote(text))
	}
	return path.Clean(text), nil
}

// The options are those of nfs(5) and mount(8).
const (
	safeOptions = "vers nfsvers minorversion proto tcp rdma port mountport mountproto mountvers clientaddr resvport noresvport nconnect max_connect " +
		"sec xprtsec hard timeo retrans rsize wsize ac noac actimeo acregmin acregmax acdirmin acdirmax lookupcache cto lock " +
		"rdirplus nordirplus acl noacl fsc nofsc sync async noatime nodiratime relatime noexec nosuid nodev context rw defaults intr _netdev"

	// With one of these a node could miss another's lock or change in the pool's catalogue, or could not write to it.
	existingOnlyOptions = "nolock local_lock nocto ro"
)

func parseMountOption(text string) (string, error) {
	reason := ""
	switch strings.TrimPrefix(text, "nfs") {
	case "soft", "softerr":
		reason = "it drops cached writes when the server is slow"
	case "udp", "proto=udp", "proto=udp6":
		reason = "NFS over UDP can corrupt data on a fast network"
	case "bg":
		reason = "it reports success before anything is mounted"
	case "vers=2":
		reason = "that version cannot hold large files"
	default:
		return clientoption.Named(strings.Fields(safeOptions + " " + existingOnlyOptions)...)(text)
	}
	return "", fmt.Errorf("%s is not allowed, since %s; remove it", text, reason)
}

func checkFitForProvisioning(options string) error {
	for option := range strings.SplitSeq(options, ",") {
		if name, _, _ := strings.Cut(option, "="); option != "local_lock=none" && slices.Contains(strings.Fields(existingOnlyOptions), name) {
			return backends.ErrInvalid.Errorf("mountOptions: %s is only for a pool with no path, which serves existing storage: "+
				"nodes that provision must lock, write and reread the pool's files; remove it", option)
		}
	}
	return nil
}

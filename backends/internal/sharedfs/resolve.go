package sharedfs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"stowage/driver/host"
)

// Resolve returns a server's IP addresses, for a kernel client, which takes no names. It asks
// getent, which uses all of the node's sources of names. Go's resolver would also enlarge the lite build.
func Resolve(ctx context.Context, server string) ([]string, error) {
	if IsAddress(server) {
		return []string{server}, nil
	}
	output, err := host.Command{Name: "getent", Args: []string{"ahosts", server}}.Run(ctx)
	addresses := slices.DeleteFunc(strings.Fields(string(output)), func(word string) bool { return !IsAddress(word) })
	if err == nil && len(addresses) == 0 {
		err = errors.New("getent printed none")
	}
	if err != nil {
		return nil, fmt.Errorf("this node finds no address for %s (%w)", server, err)
	}
	return slices.Compact(addresses), nil
}

// IsAddress reports whether text is an IPv4 or IPv6 address.
func IsAddress(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}

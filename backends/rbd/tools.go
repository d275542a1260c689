package rbd

import (
	"cmp"
	"context"
	"encoding/base64"
	"regexp"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// rbd exits with an errno.
const (
	statusNoEntry  = 2
	statusBusy     = 16
	statusExists   = 17
	statusNotEmpty = 39
)

// patience makes a short command give up on a silent cluster well before the
// call's deadline. Mappers do not get it: they must wait for as long as it takes.
var patience = []string{"--client-mount-timeout=15", "--rados-mon-op-timeout=30", "--rados-osd-op-timeout=30"}

// image is an RBD image, and the key of the volume that it is.
type image struct {
	backend
	key, name string
}

func (b backend) image(key, name string) image { return image{b, key, name} }

func (b backend) imageOf(v backends.Volume) image { return b.image(v.Key, cmp.Or(v.Existing, v.Key)) }

// cephKey returns the user's key, from a file or a Secret with that or with a keyring.
func (i image) cephKey() ([]byte, error) {
	key, err := i.states.Credential(i.key)
	if err != nil {
		return nil, err
	}
	if key == nil {
		return nil, errNoKey
	}
	inKeyring := regexp.MustCompile(`\[client\.` + regexp.QuoteMeta(i.Settings["user"]) + `\][^[]*?\bkey\s*=\s*(\S+)`)
	if match := inKeyring.FindSubmatch(key); match != nil {
		key = match[1]
	}
	// Ceph would print a malformed key, or crash on it.
	const header = 12
	if decoded, err := base64.StdEncoding.DecodeString(string(key)); err != nil || len(decoded) <= header {
		return nil, backends.ErrDenied.Errorf("the secret \"key\", or the pool's keyFile, holds no Ceph key for client.%[1]s; use the output of `ceph auth get-key client.%[1]s`", i.Settings["user"])
	}
	return key, nil
}

var errNoKey = backends.ErrDenied.Errorf("there is no Ceph key; set keyFile in the pool, or give the volume a secretRef with the key \"key\"")

// command reads no configuration from the node, and passes the key on standard input.
func (i image) command(tool string, args ...string) (host.Command, error) {
	key, err := i.cephKey()
	connection := []string{"--conf=/dev/null", "--mon-host=" + i.Settings["monitors"], "--id=" + i.Settings["user"], "--keyfile=/dev/stdin", "--keyring=/dev/null"}
	return host.Command{Name: tool, Args: slices.Concat(connection, args), Stdin: key}, err
}

func (i image) run(ctx context.Context, tool string, args ...string) ([]byte, error) {
	cmd, err := i.command(tool, slices.Concat(patience, args)...)
	if err != nil {
		return nil, err
	}
	output, err := cmd.Run(ctx)
	return output, i.explain(err)
}

func (i image) rbd(ctx context.Context, args ...string) ([]byte, error) {
	return i.run(ctx, "rbd", append(args, "--pool="+i.Settings["pool"])...)
}

func (i image) rados(ctx context.Context, args ...string) ([]byte, error) {
	return i.run(ctx, "rados", append([]string{"--pool=" + i.Settings["pool"]}, args...)...)
}

// explain goes by the text, since only rbd's status is an errno, and it has the
// same one for a missing image, a missing pool and a monitor that does not resolve.
func (i image) explain(err error) error {
	if err == nil {
		return nil
	}
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(err.Error(), phrase) })
	}
	switch {
	case says("Permission denied", "Operation not permitted", "permission denied", "handle_auth_bad_method"):
		return backends.ErrDenied.Errorf("Ceph refuses client.%s; check its key, and that it has the profile rbd on pool %s: %w", i.Settings["user"], i.Settings["pool"], err)
	case says("timed out", "couldn't connect", "failed to fetch mon config", "error connecting"):
		return backends.ErrUnavailable.Errorf("Ceph at %s does not answer; try again when it is up: %w", i.Settings["monitors"], err)
	case says("error opening pool"):
		return backends.ErrUnavailable.Errorf("Ceph has no pool %s; create it, or correct pool.yaml: %w", i.Settings["pool"], err)
	case host.ExitStatus(err) == statusNoEntry && says("error opening image", "delete error"):
		return backends.ErrNotFound.Errorf("Ceph has no image %s in pool %s", i.name, i.Settings["pool"])
	}
	return err
}

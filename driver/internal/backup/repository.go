package backup

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/identity"
	"stowage/driver/internal/managed"
	"stowage/driver/pool"
)

const (
	// stateDir, in the pool's directory, holds restic's cache, and a marker for each repository that this node has
	// written to.
	stateDir = "backup"

	// deviceFeature stops restic from storing every directory again whenever the temporary clone has a different device
	// number. restic plans to make this the default and then to reject the flag, so findRestic tries both ways.
	deviceFeature = "RESTIC_FEATURES=device-id-for-hardlinks"
)

// Repository is a pool's restic repository.
type Repository struct {
	// OnLocked, if set, is called whenever a command is about to wait for another process's lock.
	OnLocked func()

	pool    pool.Pool
	program string
	env     []string
	secrets []string

	// dir is the path of stateDir, or empty while the pool's disk is absent. The repository can be read without it.
	dir string
}

// Open finds restic and reads the credentials. It does not contact the repository.
func Open(ctx context.Context, p pool.Pool) (*Repository, error) {
	if p.Backup == nil {
		return nil, backends.ErrInvalid.Errorf("pool %q has no repository; add backup, with repository and passwordFile, to its pool.yaml", p.Name)
	}
	r := &Repository{pool: p}
	if _, err := identity.Check(p); err == nil {
		r.dir = filepath.Join(p.Dir(), stateDir)
	}
	return r, cmp.Or(r.findRestic(ctx), r.readCredentials())
}

// Diagnose returns findings for whatever stops this node from making backups, if the pool has a repository.
func Diagnose(ctx context.Context, p pool.Pool) []backends.Finding {
	if p.Backup == nil {
		return nil
	}
	r := &Repository{pool: p}
	return slices.Concat(
		backends.Trouble("backup", "restic", r.findRestic(ctx), "put restic 0.18 or later on the node's PATH, or in the agent's image with `make image RESTIC=FILE`"),
		backends.Trouble("backup", "credentials", r.readCredentials(), "correct the pool's Secret, or the files that `stowage install --credentials DIR` copies"))
}

// findRestic finds restic and checks its version. It prefers the copy that was installed with the driver.
func (r *Repository) findRestic(ctx context.Context) (err error) {
	r.program, _ = filepath.Abs(filepath.Join(filepath.Dir(r.pool.File), pool.ResticFile))
	if _, err := os.Stat(r.program); err != nil || !strings.HasPrefix(filepath.Base(filepath.Dir(r.program)), pool.Vendor+"~") {
		if r.program, err = host.ToolPath("restic"); err != nil {
			return err
		}
	}
	// Drop the caller's RESTIC_ variables, which may be meant for an operator's own backups.
	r.env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "RESTIC_") })
	r.env = append(r.env, "PATH="+host.SearchPath(), "RESTIC_PROGRESS_FPS=5", "TZ=UTC")
	ctx, cancel := context.WithTimeout(ctx, r.pool.Timeout)
	defer cancel()
	var output []byte
	for _, env := range [][]string{append(slices.Clip(r.env), deviceFeature), r.env} {
		cmd := exec.CommandContext(ctx, r.program, "version")
		cmd.Env, cmd.WaitDelay = env, stopTime
		if output, err = cmd.Output(); err == nil {
			r.env = env
			break
		}
	}
	var major, minor int
	if err == nil {
		_, err = fmt.Sscanf(string(output), "restic %d.%d", &major, &minor)
	}
	if err != nil {
		return backends.ErrUnavailable.Errorf("%s does not run as restic: %w", r.program, err)
	}
	if major == 0 && minor < 18 {
		return backends.ErrUnavailable.Errorf("%s is restic 0.%d, and backups need 0.18 or later", r.program, minor)
	}
	return nil
}

// node returns this node's name in its cluster or, outside one, the hostname.
func (r *Repository) node() (string, error) {
	settings, err := managed.Of(r.pool)
	if settings.Node != "" || err != nil {
		return settings.Node, err
	}
	return os.Hostname()
}

// IsLocal reports whether a repository is a local path, which may be different storage on each node.
func IsLocal(repository string) bool { return filepath.IsAbs(strings.TrimPrefix(repository, "local:")) }

// listOrInit lists a volume's backups, and creates the repository if necessary. It does so only if restic says that
// there is none, and this node has never used one at that address.
func (r *Repository) listOrInit(ctx context.Context, volume string, isScheduled bool) (listing, error) {
	if err := host.MakeDir(r.dir); err != nil {
		return listing{}, err
	}
	digest := sha256.Sum256([]byte(r.pool.Backup.Repository))
	used := filepath.Join(r.dir, "used-"+hex.EncodeToString(digest[:8]))
	if _, err := os.Stat(used); err == nil {
		l, err := r.list(ctx, volume)
		if errors.Is(err, errNoRepository) {
			err = backends.ErrUnavailable.Errorf("the repository that this node has used is gone; mount or repair it or, to start a new one there, remove %s", used)
		}
		return l, err
	}
	// Lock the directory: two calls that initialised the repository at once would each give it a different master key.
	lock, err := host.LockDir(ctx, r.dir)
	if err != nil {
		return listing{}, err
	}
	defer lock.Close()
	l, err := r.list(ctx, volume)
	if errors.Is(err, errNoRepository) && isScheduled && IsLocal(r.pool.Backup.Repository) {
		// If the path is under a share that is not mounted, the repository would be created on the very disk that it
		// should protect.
		return l, backends.ErrUnavailable.Errorf("this node has no repository at %s; mount it or, if there is to be a new one, take the first backup by hand", r.pool.Backup.Repository)
	}
	if errors.Is(err, errNoRepository) {
		if err = r.run(ctx, command{args: []string{"init"}, isShort: true}); err != nil {
			if made, listErr := r.list(ctx, volume); listErr == nil { // another node has just created it
				l, err = made, nil
			}
		}
	}
	if err != nil {
		return l, err
	}
	return l, host.ReplaceFile(used, nil, 0o600)
}

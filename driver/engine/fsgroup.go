package engine

import (
	"log"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/pool"
)

// KubeletAppliesFSGroup reports whether the kubelet should recursively change the group of the pool's volumes to a
// pod's fsGroup.
func KubeletAppliesFSGroup(p pool.Pool) bool {
	return !p.Kind.KeepsOwnership || p.Settings[backends.RecursiveFSGroupOption.Name] == "true"
}

// checkFSGroup refuses a mount that would let the kubelet change the group of every file in a pre-provisioned shared
// directory. The driver can turn that off only for a whole pool, and not for one volume.
func (e *Engine) checkFSGroup(r Request) error {
	if r.FSGroup != nil && !r.ReadOnly && r.Existing != "" && e.pool.Kind.KeepsOwnership && KubeletAppliesFSGroup(e.pool) {
		return backends.ErrDenied.Errorf("pool %q has recursiveFSGroup, so the kubelet would give every file of %s to the pod's fsGroup; use supplementalGroups, or a pool without that setting", e.pool.Name, backends.Quote(r.Existing))
	}
	return nil
}

// applyFSGroup lets a pod's fsGroup write to the volume, in a pool where the kubelet has been told not to apply it. It
// sets the group and the mode as the kubelet would, but only on the root directory, and never on a pre-provisioned
// volume.
func (w *workMount) applyFSGroup(r Request) {
	if r.FSGroup == nil || r.ReadOnly || r.Block || w.volume.Existing != "" || KubeletAppliesFSGroup(w.pool) {
		return
	}
	// A failure is only logged, as the kubelet would do. It is expected where the server squashes root.
	if err := giveToGroup(w.dir, *r.FSGroup); err != nil {
		log.Printf("%s is mounted without being given to the fsGroup %d: %v", w.volume.Labels.Name, *r.FSGroup, err)
	}
}

func giveToGroup(dir string, gid int) error {
	const groupWritable = unix.S_ISGID | 0o770
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return err
	}
	if int(stat.Gid) == gid && stat.Mode&groupWritable == groupWritable {
		return nil
	}
	if err := unix.Chown(dir, -1, gid); err != nil {
		return err
	}
	return unix.Chmod(dir, stat.Mode&^unix.S_IFMT|groupWritable)
}

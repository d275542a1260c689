package engine

import (
	"log"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/pool"
)

// KubeletAppliesFSGroup reports whether the kubelet is to give every file of the pool's volumes to a pod's fsGroup.
func KubeletAppliesFSGroup(p pool.Pool) bool {
	return !p.Kind.KeepsOwnership || p.Settings[backends.RecursiveFSGroupOption.Name] == "true"
}

// checkFSGroup keeps the kubelet from a shared tree that Stowage did not make, since it cannot be told to spare one volume.
func (e *Engine) checkFSGroup(r Request) error {
	if r.FSGroup != nil && !r.ReadOnly && r.Existing != "" && e.pool.Kind.KeepsOwnership && KubeletAppliesFSGroup(e.pool) {
		return backends.ErrDenied.Errorf("pool %q has recursiveFSGroup, so the kubelet would give every file of %s to the pod's fsGroup; use supplementalGroups, or a pool without that setting", e.pool.Name, backends.Quote(r.Existing))
	}
	return nil
}

// applyFSGroup lets a pod's fsGroup write to a volume on which the kubelet has
// been told not to. It does what the kubelet would, but to the top directory
// alone, and never to existing storage.
func (s *staged) applyFSGroup(r Request) {
	if r.FSGroup == nil || r.ReadOnly || r.Block || s.volume.Existing != "" || KubeletAppliesFSGroup(s.pool) {
		return
	}
	// The kubelet too starts the pod if this fails, as it does where the server squashes root.
	if err := giveToGroup(s.dir, *r.FSGroup); err != nil {
		log.Printf("%s is mounted without being given to the fsGroup %d: %v", s.volume.Labels.Name, *r.FSGroup, err)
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

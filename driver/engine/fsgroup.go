package engine

import (
	"log"

	"golang.org/x/sys/unix"
)

// applyFSGroup lets a pod's fsGroup write to a volume on which the kubelet has
// been told not to. It does what the kubelet would, but to the top directory
// alone, and never to existing storage.
func (s *staged) applyFSGroup(r Request) {
	if r.FSGroup == nil || r.ReadOnly || r.Block || s.volume.Existing != "" || !s.pool.Kind.KeepsOwnership {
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

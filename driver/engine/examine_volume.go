package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/blockfs"
)

const (
	restartRemedy    = "see dmesg, and stop all of the volume's pods; the next mount starts it afresh, and checks it if need be"
	deviceRemedy     = "see dmesg, and stop all of the volume's pods; the next mount gets a new device"
	deadClientRemedy = "delete the pods that use it, or unmount their volumes; the next mount starts a new client"
)

// mountsByDir reads the mount table once, for all volumes.
func mountsByDir() (map[string]*mountinfo.Info, error) {
	table, err := mountinfo.GetMounts(nil)
	mounts := map[string]*mountinfo.Info{}
	for _, m := range table {
		mounts[m.Mountpoint] = m
	}
	return mounts, err
}

// examineMounts looks at a volume's mounts, other than those in another mount namespace.
func (h *held) examineMounts(ctx context.Context, uses []use, mounts map[string]*mountinfo.Info) (findings []backends.Finding) {
	uses = slices.DeleteFunc(uses, func(u use) bool {
		visible, _ := host.IsMountPoint(u.Dir)
		return !visible
	})
	for _, u := range uses {
		if u.Block {
			if err := h.checkDeviceAt(ctx, h.key, u.Dir); err != nil {
				return backends.Trouble("mounts", u.Volume, fmt.Errorf("at %s, %w", u.Dir, err), deviceRemedy)
			}
			continue
		}
		space, err := host.Probe(ctx, u.Dir)
		if err != nil && !h.pool.Kind.Block {
			findings = append(findings, deadMount(u.Dir, err)...)
			continue
		}
		if err != nil || h.pool.Kind.Block {
			// All of them share one filesystem, so one finding is enough.
			if remedy, err := h.checkMountedFilesystem(ctx, u.Dir, mounts[u.Dir], err); err != nil {
				return backends.Trouble("filesystem", u.Volume, fmt.Errorf("at %s, %w", u.Dir, err), remedy)
			}
		}
		if space.Free < space.Total/lowSpaceShare && h.pool.EnforcesSize(h.key) {
			findings = append(findings, backends.Finding{
				Check: "space", Subject: u.Dir, Severity: backends.Warning,
				Problem: fmt.Sprintf("volume %q has only %s free", u.Volume, backends.FormatSize(space.Free)), Remedy: "grow it, or remove files",
			})
		}
	}
	return findings
}

// checkMountedFilesystem is given the outcome of the mount's Probe.
func (e *Engine) checkMountedFilesystem(ctx context.Context, dir string, m *mountinfo.Info, probeErr error) (remedy string, err error) {
	if err := cmp.Or(blockfs.CheckRunning(dir), probeErr); err != nil || m == nil {
		return restartRemedy, err
	}
	options := strings.Split(m.VFSOptions, ",")
	if slices.Contains(options, "emergency_ro") || slices.Contains(options, "ro") && strings.HasPrefix(m.Options, "rw") {
		return restartRemedy, errors.New("its filesystem has become read-only")
	}
	// A node-local backend reads the superblock itself, mounted or not.
	if device, err := os.Open(m.Source); err == nil {
		defer device.Close()
		if super, _ := host.ReadSuperblock(device); super.HasErrors && e.pool.Kind.Reach != backends.OwnNode {
			return restartRemedy, errors.New("its filesystem has errors")
		}
	}
	if frozen, _ := blockfs.IsFrozen(ctx, dir); frozen {
		return "run `fsfreeze -u` on that directory, unless a backup is under way", errors.New("its filesystem is frozen, so its writers hang")
	}
	return "", nil
}

// examineClients looks at the FUSE mounts that the backend has made in the pool.
func (e *Engine) examineClients(ctx context.Context) []backends.Finding {
	dirs, err := host.FUSEMounts(host.FollowLinks(e.pool.Dir()))
	return slices.Concat(append(forEach(ctx, dirs, func(dir string) []backends.Finding {
		_, err := host.Probe(ctx, dir)
		return deadMount(dir, err)
	}, func(dir string) []backends.Finding {
		return unexamined(dir, errors.New("its checks did not end in time"))
	}), backends.Trouble("mounts", e.pool.Dir(), err, "mount /proc"))...)
}

func deadMount(dir string, err error) []backends.Finding {
	return backends.Trouble("mounts", dir, asDeadClient(err), deadClientRemedy)
}

func asDeadClient(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the client behind this mount is dead or stuck: %w", err)
}

func (h *held) examineVolume(ctx context.Context, v backends.Volume) (findings []backends.Finding) {
	// It may have changed since it was listed. To ask a server again is worth it only for a finding.
	if v.Labels.Growing || h.pool.Kind.Reach == backends.OwnNode {
		var err error
		if v, err = h.backend.Lookup(ctx, h.key); err != nil {
			return nil
		}
	}
	if h.key != h.keyOf(v.Labels.Name) {
		return backends.Trouble("volumes", h.key, fmt.Errorf("it holds volume %q of a pool with another name, and no call can find it", v.Labels.Name), "give the pool and its directory their old name back")
	}
	if v.Labels.Unfinished != "" {
		return h.examineUnfinished(v)
	}
	findings = backends.Trouble("volumes", v.Labels.Name, checkSetup(v.Labels), "install the newer Stowage again")
	if examiner, ok := h.backend.(backends.VolumeChecker); ok {
		findings = append(findings, examiner.ExamineVolume(ctx, v)...)
	}
	if isSnapshot(v.Labels.Name) {
		// A snapshot is never grown, and reserves nothing.
		return slices.DeleteFunc(findings, func(f backends.Finding) bool { return f.Check != "volumes" })
	}
	return slices.Concat(findings, h.examineGrowth(v), h.examineInodes(ctx, v))
}

func (h *held) examineGrowth(v backends.Volume) []backends.Finding {
	l, failure := v.Labels, h.readMark(growthMark)
	growth := backends.Finding{
		Check: "growth", Subject: l.Name, Severity: backends.Warning,
		Remedy: "remove the cause, and restart its pods; the next mount tries again",
	}
	switch {
	case l.Growing && l.IsBlock() && !h.hasMark(holderMark):
		return nil // its next device has the new size
	case l.Growing && l.GrowthLimit > 0:
		growth.Problem = fmt.Sprintf("its filesystem has stopped at %s of its %s, since it could not safely grow further", backends.FormatSize(l.GrowthLimit), backends.FormatSize(v.Size))
		growth.Remedy, failure = "copy its files to a new volume", ""
	case l.Growing:
		growth.Severity, growth.Problem = backends.Fault, "its filesystem is smaller than its "+backends.FormatSize(v.Size)
		if l.IsBlock() {
			growth.Problem = "its pods may not see all of its " + backends.FormatSize(v.Size)
		}
		growth.Remedy = "restart its pods; the next mount finishes the growth"
		// Opening a shared volume that is idle here could take it from the node that is about to need it.
		if uses, _ := h.uses(h.key); len(uses) > 0 || h.pool.Kind.Reach == backends.OwnNode {
			growth.Fix = func(ctx context.Context) error {
				err := h.withOpen(ctx, v, func(ctx context.Context, s *staged) error { return s.grow(ctx, v.Size) })
				_, releaseErr := h.release(ctx)
				return errors.Join(err, releaseErr)
			}
		}
	case l.Requested > v.Size:
		growth.Problem = fmt.Sprintf("its claim shows %s, but it has only %s", backends.FormatSize(l.Requested), backends.FormatSize(v.Size))
	case failure != "":
		growth.Problem = "it is mounted at its old size"
	default:
		return nil
	}
	if failure != "" {
		growth.Problem += ": " + failure
	}
	return []backends.Finding{growth}
}

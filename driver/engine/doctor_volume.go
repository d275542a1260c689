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
	restartRemedy    = "see dmesg, and stop all of the volume's pods; the next mount starts from scratch, and checks the filesystem if necessary"
	deviceRemedy     = "see dmesg, and stop all of the volume's pods; the next mount gets a new device"
	deadClientRemedy = "delete the pods that use it, or unmount their volumes; the next mount starts a new client"
)

// mountsByDir reads the mount table, and indexes it by mount point.
func mountsByDir() (map[string]*mountinfo.Info, error) {
	table, err := mountinfo.GetMounts(nil)
	mounts := map[string]*mountinfo.Info{}
	for _, m := range table {
		mounts[m.Mountpoint] = m
	}
	return mounts, err
}

// diagnoseMounts checks the mounts of a volume that are visible in this mount namespace.
func (lv *lockedVolume) diagnoseMounts(ctx context.Context, refs []mountRef, mounts map[string]*mountinfo.Info) (findings []backends.Finding) {
	refs = slices.DeleteFunc(refs, func(ref mountRef) bool {
		visible, _ := host.IsMountPoint(ref.Dir)
		return !visible
	})
	for _, ref := range refs {
		if ref.Block {
			if err := lv.checkDeviceAt(ctx, lv.key, ref.Dir); err != nil {
				return backends.Trouble("mounts", ref.Volume, fmt.Errorf("at %s, %w", ref.Dir, err), deviceRemedy)
			}
			continue
		}
		space, err := host.Probe(ctx, ref.Dir)
		if err != nil && !lv.pool.Kind.Block {
			findings = append(findings, deadMountFinding(ref.Dir, err)...)
			continue
		}
		if err != nil || lv.pool.Kind.Block {
			// All mounts of a device share one filesystem, so one finding is enough.
			if remedy, err := lv.checkMountedFilesystem(ctx, ref.Dir, mounts[ref.Dir], err); err != nil {
				return backends.Trouble("filesystem", ref.Volume, fmt.Errorf("at %s, %w", ref.Dir, err), remedy)
			}
		}
		if space.Free < space.Total/lowSpaceDivisor && lv.pool.EnforcesSize(lv.key) {
			findings = append(findings, backends.Finding{
				Check: "space", Subject: ref.Dir, Severity: backends.Warning,
				Problem: fmt.Sprintf("volume %q has only %s free", ref.Volume, backends.FormatSize(space.Free)), Remedy: "grow it, or remove files",
			})
		}
	}
	return findings
}

// checkMountedFilesystem returns an error and its remedy if the filesystem at dir has failed, become read-only,
// recorded errors or been frozen. probeErr is what [host.Probe] returned for dir.
func (e *Engine) checkMountedFilesystem(ctx context.Context, dir string, m *mountinfo.Info, probeErr error) (remedy string, err error) {
	if err := cmp.Or(blockfs.CheckRunning(dir), probeErr); err != nil || m == nil {
		return restartRemedy, err
	}
	options := strings.Split(m.VFSOptions, ",")
	if slices.Contains(options, "emergency_ro") || slices.Contains(options, "ro") && strings.HasPrefix(m.Options, "rw") {
		return restartRemedy, errors.New("its filesystem has become read-only")
	}
	// Errors in the superblock are reported only for shared storage. A node-local backend reports them itself, whether
	// or not the volume is mounted.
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

// diagnoseClients checks that the FUSE clients which the backend has mounted in the pool's directory still answer.
func (e *Engine) diagnoseClients(ctx context.Context) []backends.Finding {
	dirs, err := host.FUSEMounts(host.FollowLinks(e.pool.Dir()))
	return slices.Concat(append(forEach(ctx, dirs, func(dir string) []backends.Finding {
		_, err := host.Probe(ctx, dir)
		return deadMountFinding(dir, err)
	}, func(dir string) []backends.Finding {
		return uncheckedFinding(dir, errors.New("its checks did not end in time"))
	}), backends.Trouble("mounts", e.pool.Dir(), err, "mount /proc"))...)
}

func deadMountFinding(dir string, err error) []backends.Finding {
	return backends.Trouble("mounts", dir, asDeadClient(err), deadClientRemedy)
}

func asDeadClient(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the client behind this mount is dead or stuck: %w", err)
}

func (lv *lockedVolume) diagnoseVolume(ctx context.Context, v backends.Volume) (findings []backends.Finding) {
	// The volume may have changed since it was listed. Look it up again if that is cheap, or if it would otherwise be
	// reported as growing.
	if v.Labels.Growing || lv.pool.Kind.Reach == backends.OwnNode {
		var err error
		if v, err = lv.backend.Lookup(ctx, lv.key); err != nil {
			return nil
		}
	}
	if lv.key != lv.keyOf(v.Labels.Name) {
		return backends.Trouble("volumes", lv.key, fmt.Errorf("it holds volume %q of a pool with another name, and no call can find it", v.Labels.Name), "give the pool and its directory their old name back")
	}
	if v.Labels.Unfinished != "" {
		return lv.diagnoseUnfinished(v)
	}
	findings = backends.Trouble("volumes", v.Labels.Name, checkInitState(v.Labels), "install the newer Stowage again")
	if checker, ok := lv.backend.(backends.VolumeChecker); ok {
		findings = append(findings, checker.ExamineVolume(ctx, v)...)
	}
	if isSnapshot(v.Labels.Name) {
		// Snapshots never grow and reserve no space, so only the findings about damage apply.
		return slices.DeleteFunc(findings, func(f backends.Finding) bool { return f.Check != "volumes" })
	}
	return slices.Concat(findings, lv.diagnoseGrowth(v), lv.diagnoseInodes(ctx, v))
}

func (lv *lockedVolume) diagnoseGrowth(v backends.Volume) []backends.Finding {
	l, failure := v.Labels, lv.readMark(growthErrorMark)
	growth := backends.Finding{
		Check: "growth", Subject: l.Name, Severity: backends.Warning,
		Remedy: "remove the cause, and restart its pods; the next mount tries again",
	}
	switch {
	case l.Growing && l.IsBlock() && !lv.hasMark(holderMark):
		return nil // it is not mounted, and will have the new size when it next is
	case l.Growing && l.GrowthLimit > 0:
		growth.Problem = fmt.Sprintf("its filesystem has stopped at %s of its %s, since it could not safely grow further", backends.FormatSize(l.GrowthLimit), backends.FormatSize(v.Size))
		growth.Remedy, failure = "copy its files to a new volume", ""
	case l.Growing:
		growth.Severity, growth.Problem = backends.Fault, "its filesystem is smaller than its "+backends.FormatSize(v.Size)
		if l.IsBlock() {
			growth.Problem = "its pods may not see all of its " + backends.FormatSize(v.Size)
		}
		growth.Remedy = "restart its pods; the next mount finishes the growth"
		// Offer no repair for a shared volume that is not in use here. Opening it could lock out a node that is about
		// to mount it.
		if refs, _ := lv.mountRefs(lv.key); len(refs) > 0 || lv.pool.Kind.Reach == backends.OwnNode {
			growth.Fix = func(ctx context.Context) error {
				err := lv.withOpen(ctx, v, func(ctx context.Context, w *workMount) error { return w.grow(ctx, v.Size) })
				_, releaseErr := lv.release(ctx)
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

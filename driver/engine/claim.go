package engine

import (
	"context"
	"strings"

	"stowage/backends"
)

// Bind records which claim now has a volume, and whether that claim admits only one pod at a time.
func (e *Engine) Bind(ctx context.Context, name, claim string, singlePod bool) error {
	if err := CheckName(name); err != nil {
		return err
	}
	if err := checkClaim(claim); err != nil {
		return err
	}
	return e.withLockAndRelease(ctx, e.keyOf(name), func(ctx context.Context, lv *lockedVolume) error {
		v, err := lv.lookup(ctx, name)
		if err != nil {
			return err
		}
		return lv.setLabels(ctx, &v, func(l *backends.Labels) { l.Claim, l.SinglePod = claim, singlePod })
	})
}

func checkClaim(claim string) error {
	if namespace, name, _ := strings.Cut(claim, "/"); checkNamespace(namespace) != nil || CheckName(name) != nil {
		return backends.ErrInvalid.Errorf("%s is not a claim; write NAMESPACE/NAME", backends.Quote(claim))
	}
	return nil
}

// requireOnlyPod enforces ReadWriteOncePod, because the scheduler does not see pods that set their own nodeName. If
// alone is set, it refuses any other mount of the volume, and not only another pod's.
func (lv *lockedVolume) requireOnlyPod(v backends.Volume, dir string, alone bool) error {
	if !alone && (!v.Labels.SinglePod || !isPodVolume(dir)) {
		return nil
	}
	refs, err := lv.mountRefs(lv.key)
	for _, ref := range refs {
		if ref.statusErr != nil {
			return ref.errInUse()
		}
		if !ref.mounted || ref.Staged || ref.Job || ref.Dir == dir {
			continue
		}
		if alone {
			return backends.ErrInUse.Errorf("volume %q is for one pod at a time, and is mounted at %s; stop that pod, or unmount it, first", v.Labels.Name, ref.Dir)
		}
		if isPodVolume(ref.Dir) && podDirOf(ref.Dir) != podDirOf(dir) {
			return backends.ErrInUse.Errorf("claim %s is ReadWriteOncePod, and another pod has it mounted at %s; stop that pod first", v.Labels.Claim, ref.Dir)
		}
	}
	return err
}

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
	return e.change(ctx, e.keyOf(name), func(ctx context.Context, h *held) error {
		v, err := h.lookup(ctx, name)
		if err != nil {
			return err
		}
		return h.setLabels(ctx, &v, func(l *backends.Labels) { l.Claim, l.SinglePod = claim, singlePod })
	})
}

func checkClaim(claim string) error {
	if namespace, name, _ := strings.Cut(claim, "/"); checkNamespace(namespace) != nil || CheckName(name) != nil {
		return backends.ErrInvalid.Errorf("%s is not a claim; write NAMESPACE/NAME", backends.Quote(claim))
	}
	return nil
}

// requireOnlyPod enforces ReadWriteOncePod, which the scheduler cannot for a pod that names
// its own node. With alone, no other mount may exist, whether or not it is a pod's.
func (h *held) requireOnlyPod(v backends.Volume, dir string, alone bool) error {
	if !alone && (!v.Labels.SinglePod || !isPodVolume(dir)) {
		return nil
	}
	uses, err := h.uses(h.key)
	for _, u := range uses {
		if u.doubt != nil {
			return u.inUse()
		}
		if !u.mounted || u.Staged || u.Job || u.Dir == dir {
			continue
		}
		if alone {
			return backends.ErrInUse.Errorf("volume %q is for one pod at a time, and is mounted at %s; stop that pod, or unmount it, first", v.Labels.Name, u.Dir)
		}
		if isPodVolume(u.Dir) && podDirOf(u.Dir) != podDirOf(dir) {
			return backends.ErrInUse.Errorf("claim %s is ReadWriteOncePod, and another pod has it mounted at %s; stop that pod first", v.Labels.Claim, u.Dir)
		}
	}
	return err
}

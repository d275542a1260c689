package agent

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/pool"
)

// backupAnnotation on a claim controls its scheduled backups. "false" turns them off, and "live" reads the volume
// itself instead of a temporary clone.
const backupAnnotation = pool.Vendor + "/backup"

// backupTarget is a volume that this node should back up.
type backupTarget struct {
	volume, claim string
	isLive        bool

	// isBlocked is set for a claim's volume while the API server is unreachable, since the claim may have opted out.
	isBlocked bool
}

// volumeUsage is a listedVolume together with its attachment and its mounts on this node.
type volumeUsage struct {
	listedVolume
	AttachedTo string            `json:"attachedTo"`
	Mounts     []json.RawMessage `json:"mounts"`
}

// isBackedUpHere reports whether this node is the one that backs up the volume. A mounted block device is backed up
// where it is mounted, since only that node can freeze it. An idle one is backed up by the leader, and only from a
// snapshot, since attaching the volume itself would keep it from its next pod.
func (v volumeUsage) isBackedUpHere(reach backends.AccessScope, isLeader, hasSnapshots bool) bool {
	switch reach {
	case backends.OwnNode:
		return true
	case backends.OneNode:
		return len(v.Mounts) > 0 || isLeader && hasSnapshots && v.AttachedTo == ""
	default:
		return isLeader
	}
}

// targetFor returns the backup target for a volume, and whether it should be backed up. These are not: raw block
// volumes, which have no files; ephemeral volumes; and volumes whose claim has opted out or no longer exists.
func (p *provisioner) targetFor(v listedVolume) (d backupTarget, isWanted bool) {
	d = backupTarget{volume: v.Name, claim: v.Claim}
	if v.VolumeMode == flex.BlockMode {
		return d, false
	}
	if p.Client == nil || !p.caches.synced() {
		d.isBlocked = v.Claim != "" || engine.IsPV(v.Name)
		return d, strings.Count(v.Name, "/") < 2
	}
	pv := p.pvOfVolume(v.Name)
	if pv == nil || pv.Spec.ClaimRef == nil {
		return d, v.Claim == "" && strings.Count(v.Name, "/") < 2
	}
	d.claim = bindingOf(pv).claim
	claim := p.caches.claim(d.claim)
	if claim == nil || claim.Spec.VolumeName != pv.Name {
		return d, false
	}
	setting := strings.TrimSpace(claim.Annotations[backupAnnotation])
	d.isLive = strings.EqualFold(setting, "live")
	isOn, err := backends.ParseBool(cmp.Or(setting, "true"))
	if err != nil && !d.isLive {
		p.warn(claimReference(claim), claim.UID, "BackupAnnotationIgnored", fmt.Sprintf("the annotation %s takes false or live, not %s, so the claim is backed up as usual", backupAnnotation, backends.Quote(setting)))
	}
	return d, isOn != "false"
}

func claimReference(claim *corev1.PersistentVolumeClaim) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
}

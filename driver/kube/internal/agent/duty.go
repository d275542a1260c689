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

// backupAnnotation, on a claim, is false for no scheduled backups, or live for ones that make no copy first.
const backupAnnotation = pool.Vendor + "/backup"

// duty is a volume that this node is to back up.
type duty struct {
	volume, claim string
	isLive        bool

	// isBlocked is set for a claim's volume while the agent cannot see whether the claim has opted out.
	isBlocked bool
}

// heldVolume is a row of the driver's ls, with who has the volume.
type heldVolume struct {
	listedVolume
	AttachedTo string            `json:"attachedTo"`
	Mounts     []json.RawMessage `json:"mounts"`
}

// fallsTo reports whether this is the one node to back up the volume. Only the node that has
// a device mounted can freeze it. To read an idle one with no snapshot would take it from its next pod.
func (v heldVolume) fallsTo(reach backends.AccessScope, isLeader, hasSnapshots bool) bool {
	switch reach {
	case backends.OwnNode:
		return true
	case backends.OneNode:
		return len(v.Mounts) > 0 || isLeader && hasSnapshots && v.AttachedTo == ""
	default:
		return isLeader
	}
}

// dutyFor leaves out raw devices, which have no files, ephemeral volumes, those of claims that have opted out, and those whose claims are gone.
func (p *provisioner) dutyFor(v listedVolume) (d duty, isWanted bool) {
	d = duty{volume: v.Name, claim: v.Claim}
	if v.VolumeMode == flex.BlockMode {
		return d, false
	}
	if p.Client == nil || !p.caches.synced() {
		d.isBlocked = v.Claim != "" || engine.IsPV(v.Name)
		return d, strings.Count(v.Name, "/") < 2
	}
	pv := p.volumeCalled(v.Name)
	if pv == nil || pv.Spec.ClaimRef == nil {
		return d, v.Claim == "" && strings.Count(v.Name, "/") < 2
	}
	d.claim = bindingOf(pv).claim
	claim := p.caches.claim(d.claim)
	if claim == nil || claim.Spec.VolumeName != pv.Name {
		return d, false
	}
	wish := strings.TrimSpace(claim.Annotations[backupAnnotation])
	d.isLive = strings.EqualFold(wish, "live")
	isOn, err := backends.ParseBool(cmp.Or(wish, "true"))
	if err != nil && !d.isLive {
		p.warn(claimReference(claim), claim.UID, "BackupAnnotationIgnored", fmt.Sprintf("the annotation %s takes false or live, not %s, so the claim is backed up as usual", backupAnnotation, backends.Quote(wish)))
	}
	return d, isOn != "false"
}

func claimReference(claim *corev1.PersistentVolumeClaim) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
}

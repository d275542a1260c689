package adopt

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stowage/driver/internal/commandline"
)

// Outcome is what became of one volume.
type Outcome string

// The outcomes.
const (
	Planned  Outcome = "planned"
	Adopted  Outcome = "adopted"
	Restored Outcome = "restored"
	Failed   Outcome = "failed"
)

// Step is one volume's part of a report.
type Step struct {
	Volume  string  `json:"volume"`
	Claim   string  `json:"claim,omitempty"`
	Becomes string  `json:"becomes,omitempty"`
	Pool    string  `json:"pool,omitempty"`
	Outcome Outcome `json:"outcome"`
	Note    string  `json:"note,omitempty"`
}

// Report is what a run did, or would do.
type Report struct {
	Volumes []Step `json:"volumes"`

	// Pools has the text of each pool.yaml that the volumes need.
	Pools map[string]string `json:"pools"`
}

func (r *Report) add(name string, s *saved, outcome Outcome, err error) {
	step := Step{Volume: name, Outcome: outcome}
	if s != nil {
		step.Becomes, step.Pool = s.Adopted.Name, s.poolName()
		if s.Claim != nil {
			step.Claim = s.Claim.Namespace + "/" + s.Claim.Name
		}
		if outcome != Restored {
			r.Pools[step.Pool] = s.PoolText
			step.Note = strings.Join(slices.Concat(s.Notes, differences(s.Volume)), "; ")
		}
	}
	if err != nil {
		step.Outcome, step.Note = Failed, err.Error()
	}
	r.Volumes = append(r.Volumes, step)
}

// differences returns what will not be as it was under the in-tree plugin.
func differences(old *corev1.PersistentVolume) (notes []string) {
	if old.Spec.PhotonPersistentDisk != nil {
		notes = append(notes, "a pod's fsGroup will change the group and mode of every file, and SELinux their labels, which the old plugin did not do")
	}
	if old.Spec.Flocker != nil {
		notes = append(notes, "under SELinux its files will be relabelled for each pod, which the old plugin did not do")
	}
	if s := old.Spec; s.RBD == nil && s.PortworxVolume == nil {
		notes = append(notes, "it cannot grow through its claim, so its class should not have allowVolumeExpansion")
	}
	if policy := old.Spec.PersistentVolumeReclaimPolicy; policy == corev1.PersistentVolumeReclaimDelete || policy == corev1.PersistentVolumeReclaimRecycle {
		notes = append(notes, "it will be retained when its claim is deleted")
	}
	for _, finalizer := range old.Finalizers {
		if domain, _, _ := strings.Cut(finalizer, "/"); !strings.HasSuffix("."+domain, ".kubernetes.io") {
			notes = append(notes, "it loses the finalizer "+finalizer)
		}
	}
	if options := old.Spec.MountOptions; len(options) > 0 && old.Spec.CephFS == nil && old.Spec.NFS == nil {
		note := "FlexVolume has no mount options, so it loses " + strings.Join(options, ",")
		if old.Spec.Glusterfs != nil {
			note += "; those of the client can go in the pool's clientOptions"
		}
		notes = append(notes, note)
	}
	return notes
}

// Print writes a table, and then the pools.
func (r *Report) Print(w io.Writer) {
	if len(r.Volumes) == 0 {
		fmt.Fprintln(w, "There is nothing to do.")
		return
	}
	fmt.Fprintln(w, "VOLUME\tCLAIM\tSTOWAGE'S VOLUME\tPOOL\tOUTCOME")
	for _, s := range r.Volumes {
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\n", s.Volume, s.Claim, s.Becomes, s.Pool, strings.TrimSuffix(string(s.Outcome)+": "+s.Note, ": "))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Pools)) {
		fmt.Fprintf(w, "\n# %s.yaml, for `stowage-kube manifests --pool`\n%s", name, r.Pools[name])
	}
	if slices.ContainsFunc(r.Volumes, func(s Step) bool { return s.Outcome == Planned }) {
		fmt.Fprintln(w, "\nNothing has been changed. Add --apply to do this.")
	}
}

// Err counts the failures.
func (r *Report) Err() error {
	failed := slices.DeleteFunc(slices.Clone(r.Volumes), func(s Step) bool { return s.Outcome != Failed })
	if len(failed) > 0 {
		return fmt.Errorf("%d of %d volumes failed; running this again carries on", len(failed), len(r.Volumes))
	}
	return nil
}

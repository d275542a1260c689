package adopt

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stowage/backends"
	"stowage/backends/all"
)

var (
	// needlessOptions ask for what every mount gets, or mean something only in fstab.
	needlessOptions = strings.Fields("rw defaults async exec nosuid nodev _netdev nofail auto noauto comment intr nointr")

	// flagOptions belong to one mount, not to the filesystem, so volumes that differ in them can share a pool.
	flagOptions = strings.Fields("noexec noatime atime relatime strictatime nodiratime diratime")

	// dispensableOptions change neither which files a pod sees nor their owners and modes.
	dispensableOptions = strings.Fields("suid dev sloppy soft softerr softreval nohard bg fg retry udp sharecache nosharecache fsc " +
		"cache nostrictsync noshare mount_timeout recover_session")
)

// mountOptionsOf returns the options that the kubelet gave an in-tree volume, in its order.
// The old annotation wins over the field, and the kubelet sorts the entries.
func mountOptionsOf(pv *corev1.PersistentVolume) []string {
	entries := pv.Spec.MountOptions
	if annotation := pv.Annotations[corev1.MountOptionAnnotation]; annotation != "" {
		entries = strings.Split(annotation, ",")
	}
	return splitOptions(strings.Join(slices.Compact(slices.Sorted(slices.Values(entries))), ","))
}

func splitOptions(list string) (options []string) {
	for option := range strings.SplitSeq(list, ",") {
		if option = strings.TrimSpace(option); option != "" {
			options = append(options, option)
		}
	}
	return options
}

// takeOptions shares the old mount options between the PV and the pool. It refuses one that
// the backend does not take, unless the volume is known to look the same without it.
func (s *source) takeOptions(options []string, remedy string) error {
	kinds := all.Kinds()
	i := slices.IndexFunc(kinds, func(k backends.Kind) bool { return k.Name == s.backend })
	if i < 0 {
		return fmt.Errorf("this build has no backend %s", s.backend)
	}
	setting, err := kinds[i].Options.Find("mountOptions")
	if err != nil {
		return err
	}
	var kept, lost []string
	for _, option := range options {
		name, _, _ := strings.Cut(option, "=")
		switch _, refusal := setting.Check(option); {
		case option == "ro":
			s.readOnly = true
		case slices.Contains(needlessOptions, name), strings.HasPrefix(name, "x-"):
		case slices.Contains(flagOptions, option):
			s.flags = append(s.flags, option)
		case refusal == nil:
			kept = append(kept, option)
		case slices.Contains(dispensableOptions, name):
			lost = append(lost, option)
		default:
			return backends.ErrInvalid.Errorf("the backend %s does not take its mount option %s; %s", s.backend, backends.Quote(withoutSecret(option)), remedy)
		}
	}
	if len(kept) > 0 {
		s.settings = append(s.settings, [2]string{"mountOptions", quoted(kept)})
	}
	if len(lost) > 0 {
		s.notes = append(s.notes, "it loses the mount options "+strings.Join(lost, ","))
	}
	return nil
}

func withoutSecret(option string) string {
	if name, _, _ := strings.Cut(option, "="); name == "secret" || strings.HasPrefix(name, "pass") {
		return name
	}
	return option
}

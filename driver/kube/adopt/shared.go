package adopt

import (
	"cmp"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

const editMountOptions = "if the volume can do without it, remove it from the PV"

// cephKey prints the key of a CephFS Secret, which the in-tree plugin took under any name.
const cephKey = `'go-template={{with .data.key}}{{base64decode .}}{{else}}{{range .data}}{{base64decode .}}{{end}}{{end}}'`

func cephfsSource(v *corev1.CephFSPersistentVolumeSource, options []string, claimNamespace string) (source, error) {
	user := cmp.Or(v.User, "admin")
	s := source{backend: "cephfs", existing: path.Clean("/" + v.Path), readOnly: v.ReadOnly}
	keyFile := quoted(cmp.Or(v.SecretFile, "/etc/ceph/"+user+".secret"))
	if v.SecretRef != nil {
		keyFile = "key"
		s.secret = newSecret(v.SecretRef, claimNamespace, keyFile, cephKey)
	}
	// The plugin joined the monitors with commas, so one entry may hold several.
	monitors := splitOptions(strings.Join(v.Monitors, ","))
	slices.Sort(monitors)
	s.settings = [][2]string{{"monitors", quoted(monitors)}, {"user", quoted(user)}, {"keyFile", keyFile}}

	var fsName string
	var others []string
	for _, option := range options {
		switch name, value, _ := strings.Cut(option, "="); name {
		case "mds_namespace", "fs", "client_fs", "client_mds_namespace": // the last two are ceph-fuse's
			fsName = value
		default:
			others = append(others, option)
		}
	}
	if fsName != "" {
		s.settings = append(s.settings, [2]string{"fsName", quoted(fsName)})
	}
	err := s.takeOptions(others, editMountOptions)
	return s, err
}

func nfsSource(v *corev1.NFSVolumeSource, options []string) (source, error) {
	s := source{
		backend: "nfs", existing: path.Clean("/" + v.Path), readOnly: v.ReadOnly,
		settings: [][2]string{{"server", quoted(v.Server)}},
		notes:    []string{"Kubernetes can still mount it as it is"},
	}
	if v.ReadOnly && !slices.Contains(options, "ro") {
		s.notes = append(s.notes, ignoredReadOnly)
	}
	err := s.takeOptions(options, editMountOptions)
	return s, err
}

// For nfs and FlexVolume, the kubelet heeds only the readOnly with which a pod names the claim.
const ignoredReadOnly = "it will be read-only, as the PV says, though the kubelet ignored that"

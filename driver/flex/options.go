package flex

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/internal/optionkey"
)

// Keys that come from Kubernetes. Its API refuses this prefix in a pod's or a
// PV's options, so they can be trusted.
const (
	kubernetesPrefix = optionkey.KubernetesPrefix

	NameKey         = kubernetesPrefix + "pvOrVolumeName"
	fsTypeKey       = optionkey.FSType
	readWriteKey    = optionkey.ReadWrite
	podNamespaceKey = optionkey.PodNamespace
	podUIDKey       = optionkey.PodUID
	secretPrefix    = optionkey.SecretPrefix

	// These keys describe the claim that a provisioner is serving: its NAMESPACE/NAME, whether it asks for several
	// nodes at once or for only one pod, its selected node, that node's zone, and its labels.
	ClaimKey         = kubernetesPrefix + "claim"
	ManyNodesKey     = kubernetesPrefix + "claim.manyNodes"
	SinglePodKey     = kubernetesPrefix + "claim.singlePod"
	NodeKey          = kubernetesPrefix + "claim.node"
	ZoneKey          = kubernetesPrefix + "claim.zone"
	ClaimLabelPrefix = kubernetesPrefix + "claim.label/"

	// ClaimAnnotationPrefix starts the keys of those of the claim's annotations that are meant for the storage.
	ClaimAnnotationPrefix = kubernetesPrefix + "claim.annotation/"
)

// These are the options for the volume mode and the mount options, and the two volume modes, as Kubernetes spells them.
const (
	VolumeModeKey   = "volumeMode"
	MountOptionsKey = "mountOptions"

	FilesystemMode = "Filesystem"
	BlockMode      = "Block"
)

// CommonOptions returns the options that every backend accepts.
func CommonOptions() backends.Options {
	return backends.Options{
		{Name: "name", Scope: backends.PodScope, Help: "The volume, where " + NameKey + " is absent"},
		{Name: "size", Scope: backends.PodScope, Parse: asBytes(backends.ParseTypedSize), Help: "A Kubernetes quantity, such as 512Mi or 10G"},
		{Name: "requestBytes", Scope: backends.PodScope, Parse: asBytes(backends.ParseSize), Help: "The size in bytes; it overrides the other sizes"},
		{Name: "requestMiB", Scope: backends.PodScope, Parse: asBytes(inUnit("Mi")), Help: "The size in MiB; it overrides requestGiB and size"},
		{Name: "requestGiB", Scope: backends.PodScope, Parse: asBytes(inUnit("Gi")), Help: "The size in GiB; it overrides size"},
		{Name: "readOnly", Scope: backends.PodScope, Default: "false", Parse: backends.ParseBool, Help: "Mount read-only, even where the kubelet says rw"},
		{Name: "ephemeral", Scope: backends.PodScope, Default: "false", Parse: backends.ParseBool, Help: "Make an inline volume private to its pod, and remove it with the pod"},
		{Name: "namespace", Scope: backends.PodScope, Help: "The namespace that owns a new volume with a plain name"},
		{Name: "existing", Scope: backends.ClassScope, Help: "In a PV: storage that Stowage did not create, by the storage's own name for it"},
		{Name: "fromSnapshot", Scope: backends.ClassScope, Parse: notEmpty, Help: "For provision: the snapshot that the volume is to start as"},
		{Name: "fromVolume", Scope: backends.ClassScope, Parse: notEmpty, Help: "For provision: the volume that it is to be a clone of"},
		{Name: VolumeModeKey, Scope: backends.ClassScope, Default: FilesystemMode, Parse: parseVolumeMode, Help: "Filesystem, or Block for a raw device that is never formatted"},
		{Name: MountOptionsKey, Scope: backends.ClassScope, Help: "Flags of the mount, such as noatime, separated by commas"},
	}
}

func parseVolumeMode(text string) (string, error) {
	for _, mode := range []string{FilesystemMode, BlockMode} {
		if strings.EqualFold(text, mode) {
			return mode, nil
		}
	}
	return "", fmt.Errorf("%s is neither %s nor %s", backends.Quote(text), FilesystemMode, BlockMode)
}

// notEmpty refuses an empty value. An unset variable in a script would otherwise create an empty volume instead of a
// copy.
func notEmpty(text string) (string, error) {
	if text == "" {
		return "", errors.New("it is empty; give a name, or remove the option")
	}
	return text, nil
}

func asBytes(parse func(string) (int64, error)) func(string) (string, error) {
	return func(text string) (string, error) {
		size, err := parse(text)
		return strconv.FormatInt(size, 10), err
	}
}

func inUnit(unit string) func(string) (int64, error) {
	return func(text string) (int64, error) {
		if text = strings.TrimSpace(text); text == "" || strings.Trim(text, "-0123456789.") != "" {
			return 0, fmt.Errorf("%s is not a plain number; leave out the unit, or use the option size", backends.Quote(text))
		}
		return backends.ParseSize(text + unit)
	}
}

// parseRequest validates a call's options against the option table of the pool's backend, and turns them into a request
// for the engine.
func parseRequest(object map[string]string, kind backends.Kind, settings backends.Values) (r engine.Request, err error) {
	values, classOnly, err := checkOwnKeys(object, kind, settings)
	if err != nil {
		return r, err
	}
	var named bool
	if r.Name, named = object[NameKey]; !named {
		r.Name = values["name"]
	}
	if namespace, ok := object[podNamespaceKey]; ok {
		r.Pod = &engine.Pod{Namespace: namespace, UID: object[podUIDKey]}
		if classOnly != "" && !engine.IsPV(r.Name) {
			return r, errNotForPods(classOnly)
		}
	}
	if size := cmp.Or(values["requestBytes"], values["requestMiB"], values["requestGiB"], values["size"]); size != "" {
		if r.Size, err = strconv.ParseInt(size, 10, 64); err != nil {
			return r, err
		}
	}
	if r.FSType, err = fsTypeOf(object[fsTypeKey], values[backends.FSTypeOption.Name], kind); err != nil {
		return r, err
	}
	switch access := object[readWriteKey]; access {
	case "", "rw", "ro":
		r.ReadOnly = access == "ro" || values["readOnly"] == "true"
	default:
		return r, backends.ErrInvalid.Errorf("%s must be rw or ro, not %s", readWriteKey, backends.Quote(access))
	}
	if r.FSGroup, err = fsGroupOf(object); err != nil {
		return r, err
	}
	r.Mode = values[backends.ModeOption.Name]
	r.Block, r.MountOptions = values[VolumeModeKey] == BlockMode, values[MountOptionsKey]
	r.Namespace = values["namespace"]
	r.Ephemeral = values["ephemeral"] == "true"
	r.Existing, r.FromSnapshot, r.FromVolume = values["existing"], values["fromSnapshot"], values["fromVolume"]
	r.ClaimAnnotations = withPrefix(object, ClaimAnnotationPrefix)
	r.Options, r.Node, r.Zone, r.SinglePod = values, object[NodeKey], object[ZoneKey], object[SinglePodKey] == "true"
	r.Claim, r.ManyNodes, r.ClaimLabels = object[ClaimKey], object[ManyNodesKey] == "true", withPrefix(object, ClaimLabelPrefix)
	return r, nil
}

func errNotForPods(option string) error {
	return backends.ErrDenied.Errorf("a pod's own volume may not set %s; use a claim, or a PersistentVolume with a dot in its name", option)
}

// withPrefix returns the entries whose keys have the prefix, without it.
func withPrefix(object map[string]string, prefix string) map[string]string {
	found := map[string]string{}
	for key, value := range object {
		if rest, ok := strings.CutPrefix(key, prefix); ok {
			found[rest] = value
		}
	}
	return found
}

// checkOwnKeys validates and returns the options whose keys do not start with kubernetes.io/. classOnly is the name of
// one of them that a pod may not set, if there is any.
func checkOwnKeys(object map[string]string, kind backends.Kind, settings backends.Values) (values backends.Values, classOnly string, err error) {
	table := append(CommonOptions(), kind.Options...)
	if !table.Has(backends.FSTypeOption) {
		table = append(table, backends.FSTypeOption) // accept it here, so that fsTypeOf can give a clearer error
	}
	values = backends.Values{}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		if strings.HasPrefix(key, kubernetesPrefix) {
			continue
		}
		if row, found := table.FindInTree(key); found {
			if _, fromPod := object[podNamespaceKey]; fromPod && !engine.IsPV(object[NameKey]) {
				// Refuse before CheckInTree, whose error would reveal the pool's settings.
				return nil, "", errNotForPods(row.Name)
			}
			if err := table.CheckInTree(row, object[key], settings); err != nil {
				return nil, "", err
			}
			continue
		}
		option, err := table.Find(key)
		if err != nil {
			return nil, "", err
		}
		switch option.Scope {
		case backends.PoolScope:
			return nil, "", backends.ErrInvalid.Errorf("%s is a setting of the whole pool; move it to settings in pool.yaml", option.Name)
		case backends.ClassScope:
			classOnly = option.Name
		case backends.PodScope, backends.InTreeScope:
		}
		if _, twice := values[option.Name]; twice {
			return nil, "", errGivenTwice(option.Name)
		}
		if values[option.Name], err = option.Check(object[key]); err != nil {
			return nil, "", backends.ErrInvalid.Errorf("%s: %w", option.Name, err)
		}
	}
	return values, classOnly, nil
}

func fsTypeOf(fromKubernetes, fromOptions string, kind backends.Kind) (string, error) {
	fromKubernetes, err := backends.FSTypeOption.Check(fromKubernetes)
	switch formats := kind.Options.Has(backends.FSTypeOption); {
	case err != nil:
		return "", backends.ErrInvalid.Errorf("fsType: %w", err)
	case !formats && fromOptions != "":
		return "", backends.ErrInvalid.Errorf("the backend %s makes no filesystems; remove the option fsType", kind.Name)
	case !formats:
		return "", nil // manifests often have this field out of habit
	case fromKubernetes != "" && fromOptions != "" && fromKubernetes != fromOptions:
		return "", backends.ErrInvalid.Errorf("the volume's fsType is %s, but its option fsType is %s; remove one", fromKubernetes, fromOptions)
	}
	return cmp.Or(fromKubernetes, fromOptions), nil
}

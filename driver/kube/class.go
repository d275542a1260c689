package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"stowage/backends"
	"stowage/backends/all"
	"stowage/driver/internal/optionkey"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/pool"
)

const (
	classKey       = "storage-class"
	provisionerKey = "storage-provisioner"
	backendKey     = "storage-backend"
	labelKey       = "storage-label"
	policyKey      = "reclaim-policy"
)

var classKeys = backends.Options{{Name: classKey}, {Name: provisionerKey}, {Name: backendKey}, {Name: labelKey}, {Name: policyKey}}

func classCommand() *cli.Command {
	return &cli.Command{
		Name: "class", ArgsUsage: "KEY=VALUE...",
		Usage: "Check and print a StorageClass",
		Description: `storage-class        its name (default: stowage)
storage-provisioner  its provisioner, which needs storage-class (default: stowage-local)
storage-backend      the pool's backend, which decides on the parameters and on expansion (default: any)
storage-label        a label: VALUE for stowage/storage-label, or KEY=VALUE
reclaim-policy       Retain or Delete (default: Retain)
Any other key, with or without "parameters." before it, is a parameter.`,
		Flags: []cli.Flag{&cli.StringFlag{Name: "output", Aliases: []string{"o"}, Value: "yaml", Usage: "the `FORMAT`: yaml or json"}},
		Action: func(c *cli.Context) error {
			class, err := buildClass(c.Args().Slice())
			if err != nil {
				return err
			}
			var text []byte
			switch format := c.String("output"); format {
			case "yaml":
				text, err = yaml.Marshal(class)
			case "json":
				text, err = json.MarshalIndent(class, "", "  ")
			default:
				err = fmt.Errorf("-o takes yaml or json, not %q", format)
			}
			if err == nil {
				_, err = fmt.Fprintln(c.App.Writer, strings.TrimSpace(string(text)))
			}
			return err
		},
	}
}

func buildClass(pairs []string) (*storagev1.StorageClass, error) {
	own, parameters, err := splitPairs(pairs)
	if err != nil {
		return nil, err
	}
	if own[provisionerKey] != "" && own[classKey] == "" {
		return nil, errors.New(provisionerKey + " needs " + classKey + ", to name the class")
	}
	class := &storagev1.StorageClass{
		TypeMeta:    metav1.TypeMeta{APIVersion: "storage.k8s.io/v1", Kind: "StorageClass"},
		ObjectMeta:  metav1.ObjectMeta{Name: cmp.Or(own[classKey], pool.Vendor)},
		Provisioner: cmp.Or(own[provisionerKey], pool.Provisioner("local")),
		Parameters:  parameters,
	}
	// Accept the FlexVolume driver's name too, since users often write that instead.
	if name, isDriver := strings.CutPrefix(class.Provisioner, pool.Vendor+"/"); isDriver {
		class.Provisioner = pool.Provisioner(name)
	}
	if err := cmp.Or(
		problem(classKey, validation.IsDNS1123Subdomain(class.Name)),
		problem(provisionerKey, validation.IsQualifiedName(strings.ToLower(class.Provisioner))),
		setPolicy(class, cmp.Or(own[policyKey], "Retain")),
		setLabel(class, own[labelKey]),
	); err != nil {
		return nil, err
	}
	if _, isStowage := pvsource.OfProvisioner(class.Provisioner); isStowage {
		return class, completeForStowage(class, own[backendKey])
	}
	if own[backendKey] != "" {
		return nil, fmt.Errorf("%s is for Stowage's provisioners, and %s is not one; remove it", backendKey, class.Provisioner)
	}
	return class, nil
}

// completeForStowage checks a class's parameters, and sets its binding mode and whether it allows expansion. The pool's
// file is not at hand, so unless backend is given, the pool may have any backend that accepts the parameters.
func completeForStowage(class *storagev1.StorageClass, backend string) error {
	kinds, err := kindsNamed(backend)
	if err != nil {
		return err
	}
	if err := checkParameters(class.Parameters, kinds); err != nil {
		return err
	}
	possible := slices.DeleteFunc(kinds, func(kind backends.Kind) bool {
		return checkParameters(class.Parameters, []backends.Kind{kind}) != nil
	})
	// Kubernetes accepts any expansion that the class allows, without asking the driver whether the volume can grow.
	isFixedSize := len(possible) > 0 && !slices.ContainsFunc(possible, func(kind backends.Kind) bool { return !kind.FixedSize })
	class.AllowVolumeExpansion = new(!isFixedSize)
	class.VolumeBindingMode = new(storagev1.VolumeBindingWaitForFirstConsumer)
	return nil
}

// kindsNamed returns the backend with the given name, or all of them if that is empty.
func kindsNamed(backend string) ([]backends.Kind, error) {
	kinds := all.Kinds()
	if backend == "" {
		return kinds, nil
	}
	var names []string
	for _, kind := range kinds {
		if strings.EqualFold(kind.Name, backend) {
			return []backends.Kind{kind}, nil
		}
		names = append(names, kind.Name)
	}
	return nil, fmt.Errorf("%s: there is no backend %s; give one of: %s", backendKey, backends.Quote(backend), strings.Join(names, ", "))
}

func splitPairs(pairs []string) (own, parameters map[string]string, err error) {
	own, parameters = map[string]string{}, map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		name, isParameter := strings.CutPrefix(key, "parameters.")
		if !ok || name == "" {
			return nil, nil, fmt.Errorf("%s is not KEY=VALUE", backends.Quote(pair))
		}
		into := parameters
		if option, err := classKeys.Find(key); err == nil {
			into, name = own, option.Name
		} else if !isParameter && strings.HasPrefix(strings.ReplaceAll(key, "_", "-"), "storage-") {
			return nil, nil, err
		}
		if _, twice := into[name]; twice {
			return nil, nil, fmt.Errorf("%s is given twice; remove one", backends.Quote(name))
		}
		into[name] = value
	}
	return own, parameters, nil
}

func problem(key string, problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %s", key, problems[0])
}

func setPolicy(class *storagev1.StorageClass, text string) error {
	for _, policy := range []corev1.PersistentVolumeReclaimPolicy{corev1.PersistentVolumeReclaimRetain, corev1.PersistentVolumeReclaimDelete} {
		if strings.EqualFold(text, string(policy)) {
			class.ReclaimPolicy = &policy
			return nil
		}
	}
	return fmt.Errorf("%s: %s is neither Retain nor Delete", policyKey, backends.Quote(text))
}

func setLabel(class *storagev1.StorageClass, text string) error {
	if text == "" {
		return nil
	}
	key, value, hasKey := strings.Cut(text, "=")
	if !hasKey {
		key, value = pool.Vendor+"/"+labelKey, text
	}
	class.Labels = map[string]string{key: value}
	return problem(labelKey, append(validation.IsQualifiedName(key), validation.IsValidLabelValue(value)...))
}

func checkParameters(parameters map[string]string, kinds []backends.Kind) error {
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if err := checkParameter(key, parameters[key], kinds); err != nil {
			return err
		}
	}
	return nil
}

// checkParameter accepts a parameter if any of the backends does.
func checkParameter(key, value string, kinds []backends.Kind) error {
	if agent.IsNoOpParameter(key, value) {
		return nil
	}
	key, err := agent.ParameterName(key)
	if err != nil || value == "" {
		return err
	}
	key = strings.TrimPrefix(key, optionkey.KubernetesPrefix)
	known := slices.Clone(classKeys)
	var refusal error
	for _, kind := range kinds {
		known = append(known, kind.Options...)
		if _, found := kind.Options.FindInTree(key); found {
			return nil
		}
		// Backends may give the same name different meanings, so a refusal by one is not final.
		if option, err := kind.Options.Find(key); err == nil && option.Scope != backends.PoolScope {
			if _, err = option.Check(value); err == nil {
				return nil
			}
			refusal = cmp.Or(refusal, fmt.Errorf("%s: %w", option.Name, err))
		}
	}
	option, err := known.Find(key)
	return cmp.Or(refusal, err, fmt.Errorf("%s is not a parameter of a class; a setting of the whole pool goes in pool.yaml", option.Name))
}

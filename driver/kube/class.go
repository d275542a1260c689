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
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/pool"
)

const (
	classKey       = "storage-class"
	provisionerKey = "storage-provisioner"
	labelKey       = "storage-label"
	policyKey      = "reclaim-policy"
)

var classKeys = backends.Options{{Name: classKey}, {Name: provisionerKey}, {Name: labelKey}, {Name: policyKey}}

func classCommand() *cli.Command {
	return &cli.Command{
		Name: "class", ArgsUsage: "KEY=VALUE...",
		Usage: "Check and print a StorageClass",
		Description: `storage-class        its name (default: stowage)
storage-provisioner  its provisioner, which needs storage-class (default: stowage-local)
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
	if _, isStowage := pvsource.OfProvisioner(class.Provisioner); !isStowage {
		return class, nil
	}
	class.AllowVolumeExpansion = new(true)
	class.VolumeBindingMode = new(storagev1.VolumeBindingWaitForFirstConsumer)
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if err := checkParameter(key, parameters[key]); err != nil {
			return nil, err
		}
	}
	return class, nil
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

// checkParameter accepts what any backend takes, since the pool is not at hand.
func checkParameter(key, value string) error {
	if agent.IsNoOpParameter(key, value) {
		return nil
	}
	key, err := agent.ParameterName(key)
	if err != nil || value == "" {
		return err
	}
	key = strings.TrimPrefix(key, "kubernetes.io/")
	known := slices.Clone(classKeys)
	var refusal error
	for _, kind := range all.Kinds() {
		known = append(known, kind.Options...)
		if _, found := kind.Options.FindInTree(key); found {
			return nil
		}
		// Backends give one name different meanings.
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

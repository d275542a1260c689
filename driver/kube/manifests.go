package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/pool"
	"stowage/install/manifests"
)

func manifestsCommand() *cli.Command {
	return &cli.Command{
		Name:  "manifests",
		Usage: "Print the objects that install Stowage in a cluster, for `kubectl apply -f -`",
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "pool", Usage: "a pool's `FILE`; repeat it for each pool (default: the built-in pool)"},
			&cli.StringFlag{Name: "image", Value: manifests.DefaultImage, Usage: "the container image, `REF`"},
			&cli.StringSliceFlag{Name: "pull-secret", Aliases: []string{"image-pull-secret"}, Usage: "the `NAME` of a Secret with which to pull the image"},
			&cli.StringFlag{Name: "namespace", Aliases: []string{"n"}, Value: manifests.DefaultNamespace, Usage: "the agents' namespace, by `NAME`"},
			&cli.StringSliceFlag{Name: "requests", Usage: "the agent's requests, as `RESOURCE=AMOUNT,...` (default: cpu=10m,memory=48Mi)"},
			&cli.StringSliceFlag{Name: "limits", Usage: "the agent's limits, as `RESOURCE=AMOUNT,...`"},
			&cli.StringSliceFlag{Name: "toleration", Usage: "a taint that agents tolerate, as `KEY[=VALUE][:EFFECT]`, or none (default: all)"},
			&cli.StringSliceFlag{Name: "node-selector", Usage: "a label that a node needs to get an agent, as `KEY=VALUE`"},
			&cli.IntFlag{Name: "port", Value: manifests.DefaultPort, Base: 10, Usage: "the `PORT` of the metrics"},
			&cli.StringFlag{Name: "default-class", Usage: "make the class of this `POOL` the cluster's default; POOL-csi means its CSI class"},
			&cli.StringFlag{Name: "reclaim-policy", Value: "Delete", Usage: "the classes' `POLICY`: Delete or Retain"},
			&cli.StringFlag{Name: "plugin-dir", Usage: "the kubelets' plugin directory, `DIR` (default: found on each node)"},
			&cli.StringFlag{Name: "kubelet-dir", Usage: "the kubelets' root directory, `DIR`, for CSI (default: found on each node)"},
			&cli.BoolFlag{Name: "snapshot-classes", Usage: "add a VolumeSnapshotClass for each pool with CSI; the cluster must have that CRD"},
			&cli.BoolFlag{Name: "pod-monitor", Usage: "add a PodMonitor, for the Prometheus operator"},
			&cli.StringSliceFlag{Name: "pod-monitor-label", Usage: "add the PodMonitor, with this label, as `KEY=VALUE`"},
			&cli.BoolFlag{Name: "prometheus-rule", Usage: "add the alerts as a PrometheusRule, for the Prometheus operator"},
			&cli.StringSliceFlag{Name: "prometheus-rule-label", Usage: "add the PrometheusRule, with this label, as `KEY=VALUE`"},
		},
		Action: func(c *cli.Context) error {
			config, err := manifestsConfig(c)
			if err != nil {
				return err
			}
			return manifests.Write(c.App.Writer, config)
		},
	}
}

func manifestsConfig(c *cli.Context) (manifests.Config, error) {
	if c.Int("port") == 0 { // Config would take zero to mean the default
		return manifests.Config{}, errors.New("the port 0 is not from 1 to 65535")
	}
	pools, err := loadPoolFiles(c.StringSlice("pool"))
	pairs := func(flag string) map[string]string {
		found, pairsErr := flagPairs(c, flag)
		err = cmp.Or(err, pairsErr)
		return found
	}
	monitoring := func(flag string) manifests.Monitoring {
		labels := pairs(flag + "-label")
		return manifests.Monitoring{Enabled: c.Bool(flag) || !c.IsSet(flag) && len(labels) > 0, Labels: labels}
	}
	config := manifests.Config{
		Pools: pools, Image: c.String("image"), PullSecrets: flagItems(c, "pull-secret"), Namespace: c.String("namespace"),
		Requests: pairs("requests"), Limits: pairs("limits"),
		Tolerations: parseTolerations(flagItems(c, "toleration")), NodeSelector: pairs("node-selector"),
		Port: c.Int("port"), PluginDir: c.String("plugin-dir"), KubeletDir: c.String("kubelet-dir"), SnapshotClasses: c.Bool("snapshot-classes"),
		DefaultClass: c.String("default-class"), ReclaimPolicy: spelledAs(c.String("reclaim-policy"), "Delete", "Retain"),
		PodMonitor: monitoring("pod-monitor"), PrometheusRule: monitoring("prometheus-rule"),
	}
	return config, err
}

func loadPoolFiles(files []string) ([]pool.Pool, error) {
	if len(files) == 0 {
		builtIn, err := pool.Search{}.Find()
		return []pool.Pool{builtIn}, err
	}
	var pools []pool.Pool
	for _, file := range files {
		p, err := pool.Load(file)
		if err != nil {
			return nil, err
		}
		pools = append(pools, p)
	}
	return pools, nil
}

// flagItems returns the values of a flag that may be repeated, or hold a comma-separated list.
func flagItems(c *cli.Context, flag string) (items []string) {
	for item := range strings.SplitSeq(strings.Join(c.StringSlice(flag), ","), ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

func flagPairs(c *cli.Context, flag string) (map[string]string, error) {
	pairs := map[string]string{}
	for _, item := range flagItems(c, flag) {
		key, value, found := strings.Cut(item, "=")
		if !found {
			return nil, fmt.Errorf("--%s: %s is not KEY=VALUE", flag, backends.Quote(item))
		}
		if _, twice := pairs[key]; twice {
			return nil, fmt.Errorf("--%s: %s is given twice", flag, backends.Quote(key))
		}
		pairs[key] = value
	}
	return pairs, nil
}

// parseTolerations parses taints in the syntax of `kubectl taint`. An omitted value or effect matches any.
func parseTolerations(taints []string) (tolerations []manifests.Toleration) {
	if len(taints) == 1 && taints[0] == "none" {
		return []manifests.Toleration{}
	}
	for _, taint := range taints {
		pair, effect, _ := strings.Cut(taint, ":")
		key, value, hasValue := strings.Cut(pair, "=")
		t := manifests.Toleration{Key: key, Operator: "Exists", Value: value, Effect: spelledAs(effect, "NoSchedule", "PreferNoSchedule", "NoExecute")}
		if hasValue {
			t.Operator = "Equal"
		}
		tolerations = append(tolerations, t)
	}
	return tolerations
}

// spelledAs returns the one of words that equals text apart from case, or text itself if there is none.
func spelledAs(text string, words ...string) string {
	for _, word := range words {
		if strings.EqualFold(text, word) {
			return word
		}
	}
	return text
}

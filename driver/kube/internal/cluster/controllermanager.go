package cluster

import (
	"context"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/pool"
)

// usualPluginDir is where the controller manager looks for drivers, unless it has this flag.
const usualPluginDir, pluginDirFlag = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec", "--flex-volume-plugin-dir"

// examineControllerManagers finds one that is to attach a pool's disks, but whose pod cannot see the
// node's drivers. kubeadm mounted them until 1.36. Nothing else reports it: pods only wait for their disks.
func (c *Cluster) examineControllerManagers(ctx context.Context, d *Diagnosis) error {
	var attached []string
	for _, name := range slices.Sorted(maps.Keys(c.pools)) {
		if spec, err := pool.Parse([]byte(c.pools[name])); err == nil && spec.ControllerAttaches && c.looksAtPool(name) {
			attached = append(attached, name)
		}
	}
	if len(attached) == 0 {
		return nil
	}
	pods, err := c.Client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=kube-controller-manager"})
	if apierrors.IsForbidden(err) {
		return nil // as on a control plane that is not made of pods, there is no telling
	} else if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		if slices.ContainsFunc(pod.Spec.Containers, mountsPluginDir) {
			continue
		}
		for _, name := range attached {
			d.add("", name, backends.Fault, "attach", pod.Namespace+"/"+pod.Name, "the controller manager has no mount of its plugin directory, so it attaches none of the pool's disks",
				"mount that directory in its pod, with kubeadm's extraVolumes, or give the pool `attach: node`")
		}
	}
	return nil
}

func mountsPluginDir(container corev1.Container) bool {
	dir, args := usualPluginDir, slices.Concat(container.Command, container.Args)
	for i, arg := range args {
		if value, found := strings.CutPrefix(arg, pluginDirFlag+"="); found {
			dir = value
		} else if arg == pluginDirFlag && i+1 < len(args) {
			dir = args[i+1]
		}
	}
	return slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool {
		return strings.HasPrefix(dir+"/", strings.TrimSuffix(m.MountPath, "/")+"/")
	})
}

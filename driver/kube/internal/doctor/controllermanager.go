package doctor

import (
	"context"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/pool"
)

// usualPluginDir is where the controller manager looks for FlexVolume drivers, unless pluginDirFlag says otherwise.
const usualPluginDir, pluginDirFlag = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec", "--flex-volume-plugin-dir"

// diagnoseControllerManagers reports a controller manager that should attach a pool's disks, but whose pod does not
// mount the plugin directory. kubeadm mounted it until 1.36. Nothing else reports this: pods just wait for their disks.
func diagnoseControllerManagers(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	var attached []string
	for _, name := range slices.Sorted(maps.Keys(c.Pools)) {
		if spec, err := pool.Parse([]byte(c.Pools[name])); err == nil && spec.ControllerAttaches && c.IncludesPool(name) {
			attached = append(attached, name)
		}
	}
	if len(attached) == 0 {
		return nil
	}
	pods, err := c.Client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=kube-controller-manager"})
	if apierrors.IsForbidden(err) {
		return nil // it cannot be checked, as on a control plane that does not run in pods
	} else if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		if slices.ContainsFunc(pod.Spec.Containers, mountsPluginDir) {
			continue
		}
		for _, name := range attached {
			d.Add("", name, backends.Fault, "attach", pod.Namespace+"/"+pod.Name, "the controller manager has no mount of its plugin directory, so it attaches none of the pool's disks",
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

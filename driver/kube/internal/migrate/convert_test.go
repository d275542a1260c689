package migrate

import (
	"cmp"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
)

// conversionWorld has a stopped claim, of the front end other than to, in a pool that has both.
type conversionWorld struct {
	*moveWorld
	to       cluster.FrontEnd
	poolText string
	csiNode  *storagev1.CSINode
}

func newConversionWorld(to cluster.FrontEnd) *conversionWorld {
	w := &conversionWorld{moveWorld: newMoveWorld(), to: to, poolText: "name: fast\nbackend: image\ncsi: true"}
	w.csiNode = &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: "fast.stowage"}}}}
	w.pod.Spec.NodeName, w.more = "", append(w.more, w.csiNode)
	w.pv.Spec.PersistentVolumeSource = pvsource.Source{Pool: "fast", Volume: w.pv.Name, CSI: to == cluster.Flex}.Spec()
	return w
}

func (w *conversionWorld) check(t *testing.T) error {
	c := w.cluster(t)
	c.Pools["fast"] = w.poolText
	v := &conversion{Cluster: c, log: io.Discard, Conversion: Conversion{Namespace: "shop", Claim: "data-db-1", To: w.to}}
	if err := v.findSource(t.Context()); err != nil {
		return err
	}
	return cmp.Or(v.checkSource(t.Context()), v.checkFrontEnd(t.Context(), w.reports), v.tryWrites(t.Context()))
}

func TestAConversionIsRefusedBeforeAnythingChanges(t *testing.T) {
	for to, cases := range map[cluster.FrontEnd]map[string]func(w *conversionWorld){
		cluster.CSI: {
			"pod db-1 uses it":           func(w *conversionWorld) { w.pod.Spec.NodeName = "a" },
			"being moved":                func(w *conversionWorld) { w.pv.Labels = map[string]string{cluster.MoveKey: ""} },
			"any pool of Stowage's":      func(w *conversionWorld) { w.pv.Spec.FlexVolume.Driver = "acme/disk" },
			"no node that was asked has": func(w *conversionWorld) { w.reports[0].Pools[0].Volumes = nil },
			"add `csi: true`":            func(w *conversionWorld) { w.poolText = "name: fast\nbackend: image" },
			"not registered on node a":   func(w *conversionWorld) { w.csiNode.Name = "b" },
			"delete configmaps":          func(w *conversionWorld) { w.denied = "delete" },
			"controlled by Database":     func(w *conversionWorld) { w.pv.OwnerReferences = controlledBy("acme/v1", "Database", "main") },
		},
		cluster.Flex: {
			"raw block":                       func(w *conversionWorld) { w.pv.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) },
			`mountOptions "noatime"`:          func(w *conversionWorld) { w.pv.Spec.MountOptions = []string{"noatime"} },
			`volumeHandle "other.data"`:       func(w *conversionWorld) { w.pv.Spec.CSI.VolumeHandle = "other.data" },
			"node a has no FlexVolume driver": func(w *conversionWorld) { w.reports[0].Pools[0].CSIOnly = true },
		},
	} {
		require.NoError(t, newConversionWorld(to).check(t))
		for cause, arrange := range cases {
			w := newConversionWorld(to)
			arrange(w)
			require.ErrorContains(t, w.check(t), cause)
		}
	}
}

func TestAConvertedPVKeepsWhatAMountNeeds(t *testing.T) {
	w, secret := newConversionWorld(cluster.CSI), &corev1.SecretReference{Name: "key", Namespace: "shop"}
	w.pv.Spec.FlexVolume = &corev1.FlexPersistentVolumeSource{
		Driver: "stowage/fast", FSType: "xfs", SecretRef: secret, Options: map[string]string{"existing": "old", "readOnly": "true", "size": "1Gi"},
	}
	v := &conversion{Cluster: &cluster.Cluster{}, Conversion: Conversion{To: cluster.CSI}}
	require.Equal(t, &corev1.CSIPersistentVolumeSource{
		Driver: "fast.stowage", VolumeHandle: "existing:old", FSType: "xfs", NodeStageSecretRef: secret, NodePublishSecretRef: secret,
		VolumeAttributes: map[string]string{"readOnly": "true"},
	}, v.swapFor(w.pv).To.Spec.CSI)
}

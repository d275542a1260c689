package migrate

import (
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
)

// moveWorld has three nodes with the pool fast, and on the first the claim data-db-1, which a StatefulSet's second pod uses.
type moveWorld struct {
	nodeInventory
	options MoveOptions
	class   *storagev1.StorageClass
	claim   *corev1.PersistentVolumeClaim
	pv      *corev1.PersistentVolume
	set     *appsv1.StatefulSet
	pod     *corev1.Pod
	more    []runtime.Object
	denied  string
}

func newMoveWorld() *moveWorld {
	w := &moveWorld{options: MoveOptions{ToNode: "b", Stop: true, DryRun: true, Log: io.Discard}}
	for i, name := range []string{"a", "b", "c"} {
		free := int64(i+1) * 10 * backends.GiB
		w.nodes = append(w.nodes, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: "host-" + name}}})
		w.reports = append(w.reports, cluster.NodeResult{Name: name, Node: report.Node{Pools: []report.Pool{{
			Name: "fast", Installed: true, Served: true, Chosen: true, Reach: backends.OwnNode, Disk: report.Disk{Free: new(free), Largest: new(free), Device: "8:0"},
		}}}})
	}
	w.class = &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast"}, Provisioner: "stowage-fast"}
	w.claim, w.pv = w.newClaim("data-db-1")
	w.set = &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db", Namespace: "shop", UID: "set"},
		Spec:       appsv1.StatefulSetSpec{Replicas: new(int32(3)), VolumeClaimTemplates: []corev1.PersistentVolumeClaim{{ObjectMeta: metav1.ObjectMeta{Name: "data"}}}},
	}
	w.pod = nextPodOfSet(w.set, w.claim.Name).Pod
	w.pod.UID, w.pod.Spec.NodeName = "pod", "a"
	return w
}

func (w *moveWorld) newClaim(name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "shop", UID: types.UID(name)},
		Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: name + ".fast", Resources: corev1.VolumeResourceRequirements{Requests: storageOf(8 * backends.GiB)}},
	}
	p := &w.reports[0].Pools[0]
	p.Volumes = append(p.Volumes, report.Volume{Name: claim.Spec.VolumeName})
	return claim, agent.VolumeFor(claim, w.class, "fast", flex.Volume{}, "a", w.nodes[0].Labels)
}

// addToPod gives the StatefulSet another template, and the pod its claim.
func (w *moveWorld) addToPod(template string) {
	claim, pv := w.newClaim(template + "-db-1")
	w.set.Spec.VolumeClaimTemplates = append(w.set.Spec.VolumeClaimTemplates, corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: template}})
	w.more = append(w.more, claim, pv)
}

func (w *moveWorld) makeHostPath(path string) {
	w.pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}
	w.pv.Spec.StorageClassName, w.options.ToClass = "local-path", "fast"
}

// cluster answers each dry run as a server would, and fails the test at any other write.
func (w *moveWorld) cluster(t *testing.T) *cluster.Cluster {
	client := fake.NewClientset(append(w.more, w.class, w.claim, w.pv, w.set, w.pod)...)
	client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		var dryRun []string
		var reply runtime.Object
		switch a := action.(type) {
		case clienttesting.CreateActionImpl:
			if review, isReview := a.Object.(*authorizationv1.SelfSubjectAccessReview); isReview {
				review.Status.Allowed = review.Spec.ResourceAttributes.Verb != w.denied
				return true, review, nil
			}
			dryRun, reply = a.CreateOptions.DryRun, a.Object
		case clienttesting.UpdateActionImpl:
			dryRun, reply = a.UpdateOptions.DryRun, a.Object
		case clienttesting.DeleteActionImpl:
			dryRun = a.DeleteOptions.DryRun
		case clienttesting.PatchActionImpl:
			if dryRun, reply = a.PatchOptions.DryRun, w.set; a.Resource.Resource == "persistentvolumes" {
				pv := &corev1.PersistentVolume{}
				require.NoError(t, json.Unmarshal(a.Patch, pv))
				reply = pv
			}
		default:
			return false, nil, nil
		}
		require.NotEmpty(t, dryRun, "%s %s", action.GetVerb(), action.GetResource().Resource)
		return true, reply, nil
	})
	return &cluster.Cluster{Client: client, Pools: map[string]string{"fast": "name: fast\nbackend: image"}}
}

func (w *moveWorld) move(t *testing.T, more ...string) []*MovedClaim {
	return moveTogether(t.Context(), w.cluster(t), &w.nodeInventory, "shop", append([]string{"data-db-1"}, more...), w.options)
}

func TestAMoveIsRefusedBeforeAnythingChanges(t *testing.T) {
	for cause, arrange := range map[string]func(w *moveWorld){
		"has no claim":                       func(w *moveWorld) { w.claim.Name = "other" },
		"no volume yet":                      func(w *moveWorld) { w.claim.Spec.VolumeName = "" },
		"raw block":                          func(w *moveWorld) { w.claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) },
		"not bound to it":                    func(w *moveWorld) { w.pv.Spec.ClaimRef.UID = "another" },
		"neither Stowage's":                  func(w *moveWorld) { w.pv.Spec.FlexVolume.Driver = "acme/disk" },
		"pre-provisioned":                    func(w *moveWorld) { w.pv.Spec.FlexVolume.Options = map[string]string{"existing": "x"} },
		"cannot be read":                     func(w *moveWorld) { w.pv.Annotations[cluster.MoveKey] = `{"version": 2}` },
		"being converted":                    func(w *moveWorld) { w.pv.Annotations[cluster.ConvertKey] = "{}" },
		"no FlexVolume driver for pool fast": func(w *moveWorld) { w.reports[1].Pools[0].CSIOnly = true },
		"not served through CSI": func(w *moveWorld) {
			w.class.Provisioner, w.pv.Spec.StorageClassName, w.options.ToClass = "fast.stowage", "old", "fast"
		},
		"no node that was asked has": func(w *moveWorld) { w.reports[0].Pools[0].Volumes = nil },
		`no class "slow"`:            func(w *moveWorld) { w.options.ToClass = "slow" },
		"no agent serves pool gone":  func(w *moveWorld) { w.class.Provisioner = "stowage-gone" },
		"mountOptions": func(w *moveWorld) {
			w.class.MountOptions, w.pv.Spec.StorageClassName, w.options.ToClass = []string{"noatime"}, "old", "fast"
		},
		"one node at a time":                 func(w *moveWorld) { w.claim.Spec.AccessModes = append(w.claim.Spec.AccessModes, corev1.ReadWriteMany) },
		`no node "d"`:                        func(w *moveWorld) { w.options.ToNode = "d" },
		"silent":                             func(w *moveWorld) { w.reports[1].Err = errors.New("silent") },
		"lacks pool fast":                    func(w *moveWorld) { w.reports[1].Pools[0].Chosen = false },
		"takes no volumes: no disk":          func(w *moveWorld) { w.reports[1].Pools[0].Disk.Problem = "no disk" },
		"room for 20Gi, and 21Gi":            func(w *moveWorld) { w.options.Size = 21 * backends.GiB },
		"cordoned":                           func(w *moveWorld) { w.nodes[1].Spec.Unschedulable = true },
		"its taint gpu:NoSchedule":           func(w *moveWorld) { w.nodes[1].Spec.Taints = []corev1.Taint{{Key: "gpu", Effect: "NoSchedule"}} },
		"of StatefulSet db rules it out":     func(w *moveWorld) { w.set.Spec.Template.Spec.NodeSelector = w.nodes[0].Labels },
		"nodeName":                           func(w *moveWorld) { w.set.Spec.Template.Spec.NodeName = "a" },
		"also has claim wal-db-1":            func(w *moveWorld) { w.addToPod("wal") },
		"pod db-1 has no owner":              func(w *moveWorld) { w.pod.OwnerReferences = nil },
		"the owner DaemonSet":                func(w *moveWorld) { w.pod.OwnerReferences[0].Kind = "DaemonSet" },
		"lack permission to watch pods":      func(w *moveWorld) { w.denied = "watch" },
		"the finalizer acme/hold":            func(w *moveWorld) { w.claim.Finalizers = []string{"acme/hold"} },
		"not a volume's directory":           func(w *moveWorld) { w.makeHostPath("//") },
		"its PV or its pods are on another":  func(w *moveWorld) { w.makeHostPath("/data"); w.options.FromNode = "c" },
		"say which with --from-node":         func(w *moveWorld) { w.makeHostPath("/data"); w.pv.Spec.NodeAffinity, w.pod.Spec.NodeName = nil, "" },
		`no class "local-path" of Stowage's`: func(w *moveWorld) { w.makeHostPath("/data"); w.options.ToClass = "" },
		"deleted with pod db-1":              func(w *moveWorld) { w.claim.OwnerReferences = controlledBy("v1", "Pod", "db-1") },
		"controlled by Database main":        func(w *moveWorld) { w.claim.OwnerReferences = controlledBy("acme/v1", "Database", "main") },
	} {
		t.Run(cause, func(t *testing.T) {
			w := newMoveWorld()
			w.options.DryRun = false
			arrange(w)
			got := w.move(t)[0]
			require.Equal(t, MoveFailed, got.Outcome)
			require.Contains(t, got.Error, cause)
		})
	}
}

func controlledBy(apiVersion, kind, name string) []metav1.OwnerReference {
	return []metav1.OwnerReference{{APIVersion: apiVersion, Kind: kind, Name: name, Controller: new(true)}}
}

func TestThePlanOfAMove(t *testing.T) {
	for want, arrange := range map[string]func(w *moveWorld){
		"(8Gi) from pool fast on a to pool fast on b, with class fast\n  --stop scales StatefulSet db from 3 to 1, and back\n  the source is then removed\n": func(*moveWorld) {},
		"is in pool fast on a already": func(w *moveWorld) { w.options.ToNode = "a" },
		"waits for pod db-1":           func(w *moveWorld) { w.options.Stop = false },
		"to pool fast on c":            func(w *moveWorld) { w.options.ToNode, w.options.evacuating = "", "a" },
		"(9Gi)":                        func(w *moveWorld) { w.pv.Spec.Capacity = storageOf(9 * backends.GiB) },
		"the source is then retained":  func(w *moveWorld) { delete(w.pv.Annotations, agent.ProvisionedByAnnotation) },
		// The template has been changed for the move.
		"would move": func(w *moveWorld) { w.pod.Spec.NodeSelector = w.nodes[0].Labels },
		// Another claim's move has it down already.
		"from 5 to 1": func(w *moveWorld) { w.set.Labels = map[string]string{stoppedFor + "other": "5"} },
		"from 3 to 0": func(w *moveWorld) { w.set.Spec.Ordinals = &appsv1.StatefulSetOrdinals{Start: 1} },
		"deletes pod db-1, since scaling StatefulSet db would delete claims\n  the source": func(w *moveWorld) {
			w.set.Spec.PersistentVolumeClaimRetentionPolicy = &appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{WhenScaled: "Delete"}
		},
		"(8Gi) from /data on a to pool fast on a": func(w *moveWorld) {
			w.makeHostPath("/data/")
			w.options.ToNode, w.pv.Spec.NodeAffinity, w.pv.Spec.Capacity = "", nil, storageOf(1000*backends.GiB)
		},
	} {
		w := newMoveWorld()
		arrange(w)
		var text strings.Builder
		Moves{Claims: w.move(t)}.Print(&text)
		require.Contains(t, text.String(), want)
	}
}

func TestClaimsThatMoveTogetherNeedRoomTogether(t *testing.T) {
	w := newMoveWorld()
	w.addToPod("wal")
	require.NoError(t, Moves{Claims: w.move(t, "wal-db-1")}.Err())
	require.Contains(t, w.move(t, "wal-db-1")[0].Error, "has room for 4Gi", "the first plan has taken its room")

	w = newMoveWorld()
	w.addToPod("wal")
	w.addToPod("tmp")
	require.Contains(t, w.move(t, "wal-db-1", "tmp-db-1")[0].Error, "has room for 20Gi, and 24Gi is needed")
}

func TestEvacuateGroupsAPodsClaimsAndNamesTheRest(t *testing.T) {
	w := newMoveWorld()
	w.addToPod("wal")
	alone, alonePV := w.newClaim("alone")
	_, released := w.newClaim("released")
	w.more = append(w.more, alone, alonePV, released)
	p := &w.reports[0].Pools[0]
	p.Volumes = slices.Concat(p.Volumes, []report.Volume{{Name: "shop/cache"}, {Name: "by-hand"}})

	var r Moves
	groups, err := claimsOn(t.Context(), w.cluster(t), &w.nodeInventory, "a", &r)
	require.NoError(t, err)
	require.Equal(t, []claimGroup{{"shop", []string{"alone"}}, {"shop", []string{"data-db-1", "wal-db-1"}}}, groups)
	require.Equal(t, []string{"PV released.fast, which has no claim", "inline volume shop/cache of pool fast", "volume by-hand of pool fast, which has no PV"}, r.Stays)
}

package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// planMoves plans the move of each claim, and changes nothing. It returns a move for every claim even with an error.
func planMoves(ctx context.Context, c *cluster.Cluster, s *nodeInventory, namespace string, names []string, o MoveOptions) (moves []*move, err error) {
	var leaving []*move
	for _, name := range names {
		m := &move{Cluster: c, options: o, result: &MovedClaim{Namespace: namespace, Claim: name, Outcome: MovePlanned}}
		if planErr := m.plan(ctx, s); planErr != nil && len(names) > 1 {
			err = cmp.Or(err, fmt.Errorf("claim %s: %w", name, planErr))
		} else {
			err = cmp.Or(err, planErr)
		}
		if moves = append(moves, m); m.result.Outcome != InPlace {
			leaving = append(leaving, m)
		}
	}
	if err != nil || len(leaving) == 0 {
		return moves, err
	}
	return moves, place(ctx, c, s, leaving, o)
}

// plan decides everything about a move except its destination node.
func (m *move) plan(ctx context.Context, s *nodeInventory) (err error) {
	o := m.options
	if err := m.findClaim(ctx); err != nil {
		return err
	}
	if m.users, err = usersOf(ctx, m.Cluster, m.Claim); err != nil {
		return err
	}
	if err := cmp.Or(m.findData(s), m.findClass(ctx)); err != nil {
		return err
	}
	m.Version, m.Command, m.Run, m.Hold = recordVersion, o.Command, uuid.NewUUID(), uuid.NewUUID()
	m.To.Volume = fmt.Sprintf("pvc-%s.%s", uuid.NewUUID(), m.To.Pool)
	request := m.Claim.Spec.Resources.Requests.Storage().Value()
	m.Stops, m.Resizes = o.Stop, o.Size != 0 && o.Size != request
	// Ignore the capacity of a directory's PV, which may be the size of a whole disk or an arbitrary figure.
	if m.Size = request; m.From.Dir == "" {
		m.Size = max(request, m.source.Spec.Capacity.Storage().Value())
	}
	m.Size = cmp.Or(o.Size, m.Size)
	m.result.From, m.result.Class, m.result.Size = m.From, m.Class, m.Size

	isSameClass := m.From.Dir == "" && m.Class == m.source.Spec.StorageClassName && m.To.Pool == m.From.Pool
	if m.NewPolicy = m.source.Spec.PersistentVolumeReclaimPolicy; !isSameClass && m.NewPolicy != corev1.PersistentVolumeReclaimRetain {
		m.NewPolicy = *cmp.Or(m.class.ReclaimPolicy, new(corev1.PersistentVolumeReclaimDelete))
	}
	if isSameClass && !m.Resizes && o.evacuating == "" && cmp.Or(o.ToNode, m.From.Node) == m.From.Node {
		m.result.Outcome, m.result.Notes = InPlace, nil
	}
	return nil
}

func (m *move) findClaim(ctx context.Context) error {
	claim, err := m.Client.CoreV1().PersistentVolumeClaims(m.result.Namespace).Get(ctx, m.result.Claim, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return fmt.Errorf("namespace %s has no claim %s; name another with -n", m.result.Namespace, backends.Quote(m.result.Claim))
	case err != nil:
		return err
	case claim.DeletionTimestamp != nil:
		return errors.New("it is being deleted")
	case claim.Spec.VolumeName == "":
		return errors.New("it has no volume yet, so there is nothing to move")
	case claim.Spec.VolumeMode != nil && *claim.Spec.VolumeMode == corev1.PersistentVolumeBlock:
		return errors.New("it is a raw block volume, and a move copies files")
	}
	if ref := metav1.GetControllerOf(claim); ref != nil && ref.Kind == "Pod" {
		return fmt.Errorf("it is deleted with pod %s, so it cannot outlast the stop that a move needs", ref.Name)
	}
	if m.source, err = m.Client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{}); err != nil {
		return err
	}
	m.Claim = forRecord(claim)
	if r, err := recordOf(m.source); err != nil || r != nil {
		return cmp.Or(err, errBeingMoved)
	}
	if metav1.HasAnnotation(m.source.ObjectMeta, cluster.ConvertKey) {
		return errors.New("it is being converted; wait for that to end or, if it was killed, run `kubectl stowage convert` again")
	}
	if m.checkSource(m.source) != nil {
		return fmt.Errorf("its PV %s is being deleted, or is not bound to it", m.source.Name)
	}
	return nil
}

// dirOf returns the directory of a hostPath or local PV, or "". local-path-provisioner creates PVs of those kinds.
func dirOf(pv *corev1.PersistentVolume) string {
	switch {
	case pv.Spec.HostPath != nil:
		return path.Clean(pv.Spec.HostPath.Path)
	case pv.Spec.Local != nil:
		return path.Clean(pv.Spec.Local.Path)
	}
	return ""
}

func (m *move) findData(s *nodeInventory) error {
	if dir := dirOf(m.source); dir != "" {
		return m.findDir(s, dir)
	}
	if _, isOurs := m.PoolOf(m.source); !isOurs {
		return fmt.Errorf("its PV %s is neither Stowage's, nor hostPath or local", m.source.Name)
	}
	source, _ := pvsource.Of(m.source)
	if source.Existing() != "" || source.Options["readOnly"] == "true" {
		return errors.New("it is pre-provisioned or read-only, which a new volume would not be; copy it with export and import")
	}
	h, err := m.FindVolume(m.source, s.reports)
	if err != nil {
		return err
	}
	m.From = Location{Node: h.Node, Pool: h.Pool.Name, Volume: source.Volume, Shared: h.Pool.Reach != backends.OwnNode}
	// Keep the volume of a static PV. Deleting that is up to whoever created it.
	m.RemovesSource = cluster.IsProvisionedIn(m.source, m.From.Pool)
	for _, snapshot := range h.Pool.Snapshots {
		if snapshot.Volume == source.Volume {
			m.result.note("snapshot %q stays in %s, where it can be restored as a new claim, but not rolled back to", cluster.ShortName(cluster.NamespaceOf(snapshot), snapshot.Name), m.From.String())
		}
	}
	return nil
}

func (m *move) findDir(s *nodeInventory, dir string) error {
	if dir == "/" || !path.IsAbs(dir) {
		return fmt.Errorf("its PV has the path %s, which is not a volume's directory", backends.Quote(dir))
	}
	allowed, running := s.nodesOf(m.source), []string{}
	for _, user := range m.users {
		if node := user.Spec.NodeName; node != "" && !slices.Contains(running, node) {
			running = append(running, node)
		}
	}
	var node string
	switch from := m.options.FromNode; {
	case from != "" && (!slices.Contains(allowed, from) || len(running) > 0 && !slices.Contains(running, from)):
		return fmt.Errorf("--from-node is %s, but its PV or its pods are on another node", backends.Quote(from))
	case from != "":
		node = from
	case len(allowed) == 1:
		node = allowed[0]
	case len(running) == 1:
		node = running[0]
	default:
		return fmt.Errorf("neither its PV nor a pod shows which node has %s; say which with --from-node", dir)
	}
	a := s.resultOf(node)
	i := slices.IndexFunc(a.Pools, func(p report.Pool) bool { return p.Installed && p.Served && p.Error == "" })
	if i < 0 {
		return errors.Join(fmt.Errorf("node %s has no working pool, whose driver would read %s", node, dir), a.Err)
	}
	m.From = Location{Node: node, Pool: a.Pools[i].Name, Dir: dir}
	return nil
}

func (m *move) findClass(ctx context.Context) (err error) {
	if m.Class = cmp.Or(m.options.ToClass, m.source.Spec.StorageClassName); m.Class == "" {
		return errors.New("it has no class; name one of Stowage's with `kubectl stowage move --to-class`")
	}
	m.class, err = m.Client.StorageV1().StorageClasses().Get(ctx, m.Class, metav1.GetOptions{})
	if swap.IgnoreNotFound(err) != nil {
		return err
	}
	var to pvsource.Source
	if err == nil {
		m.class = cluster.KeepingFrontEnd(m.class, m.source)
		to, _ = pvsource.OfProvisioner(m.class.Provisioner)
	}
	if m.To.Pool = to.Pool; m.To.Pool == "" {
		return fmt.Errorf("there is no class %s of Stowage's; name one with `kubectl stowage move --to-class`", backends.Quote(m.Class))
	}
	spec, err := pool.Parse([]byte(m.Pools[m.To.Pool]))
	if err != nil || !m.HasPool(m.To.Pool) {
		return fmt.Errorf("no agent serves pool %s, which class %s names", m.To.Pool, m.Class)
	}
	if to.CSI && !spec.CSI {
		return fmt.Errorf("pool %s, which class %s names, is not served through CSI; add `csi: true` to it", m.To.Pool, m.Class)
	}
	m.To.Shared, m.nodeLabels = spec.Kind.Reach != backends.OwnNode, spec.Nodes
	if m.To.Shared && m.options.ToNode != "" {
		return fmt.Errorf("the volumes of class %s are on no one node; leave out --to-node, or name a node-local class with --to-class", m.Class)
	}
	for _, mode := range m.Claim.Spec.AccessModes {
		if (mode == corev1.ReadWriteMany || mode == corev1.ReadOnlyMany) && spec.Kind.Reach != backends.ManyNodes {
			return fmt.Errorf("it is %s, and a volume of class %s serves one node at a time", mode, m.Class)
		}
	}
	return nil
}

package protect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/internal/backup"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// BackupRestore is a request for a new claim from a backup. ID, Class and Size are optional.
type BackupRestore struct {
	Namespace, Claim string

	// Of is the claim or inline volume that was backed up: NAME in Namespace, or NAMESPACE/NAME.
	Of string

	ID, Class string
	Size      int64
}

// RestoreBackup creates a new bound claim from a backup, on c.Node and in c.Pool if those are set.
func RestoreBackup(ctx context.Context, c *cluster.Cluster, r BackupRestore) (Restored, error) {
	if !strings.Contains(r.Of, "/") {
		r.Of = r.Namespace + "/" + r.Of
	}
	if owner, name, _ := strings.Cut(r.Of, "/"); !pool.IsDNSLabel(owner) || engine.CheckName(name) != nil {
		return Restored{}, errors.New("--backup takes CLAIM or NAMESPACE/CLAIM")
	}
	in, isNew, err := narrowFor(ctx, c, &r)
	if err != nil {
		return Restored{}, err
	}
	reports, err := in.QueryNodes(ctx, report.Space)
	if err := cmp.Or(err, in.CheckPoolExists(reports)); err != nil {
		return Restored{}, err
	}
	l, err := listBackups(ctx, in, reports)
	if err != nil {
		return Restored{}, err
	}
	b, err := l.find(r.Of, r.ID)
	if err != nil {
		return Restored{}, err
	}
	from := restoreSource{id: backupSource(r.Of) + b.ID, pool: l.readers[b.ID][0], size: cmp.Or(r.Size, b.Size)}
	if slices.Contains(l.readers[b.ID], b.Pool) {
		if from.pool = b.Pool; b.Claim != "" {
			from.formerVolume = b.Volume
		}
	}
	if err := placeRestore(ctx, in, &from, reports); err != nil {
		return Restored{}, err
	}
	from.provision = func(ctx context.Context, options map[string]string) (flex.Reply, error) {
		return provisionFromBackup(ctx, c, from, b, options)
	}
	restored, err := restore(ctx, c, r.Namespace, r.Claim, r.Class, from)
	if isNew && err != nil && ctx.Err() != nil && withdraw(ctx, c, restored, from) {
		return restored, errors.New("interrupted; neither the claim nor its volume is left")
	}
	restored.Source = fmt.Sprintf("backup %s of %s (%s)", b.ShortID(), r.Of, b.Taken.Format(time.RFC3339))
	return restored, err
}

// backupSource returns the prefix of a restoreSource's id for a backup. The backup's ID follows it.
func backupSource(of string) string { return "backup " + of + " " }

// narrowFor returns a copy of the cluster limited to the nodes and pools that may get the volume. A repeated restore
// keeps its first run's backup, pool and node, even if there are newer choices.
func narrowFor(ctx context.Context, c *cluster.Cluster, r *BackupRestore) (in *cluster.Cluster, isNew bool, err error) {
	in = new(*c)
	claim, err := c.Client.CoreV1().PersistentVolumeClaims(r.Namespace).Get(ctx, r.Claim, metav1.GetOptions{})
	if err == nil {
		id, isRepeat := strings.CutPrefix(claim.Annotations[sourceAnnotation], backupSource(r.Of))
		node := claim.Annotations[viaAnnotation]
		_, poolName, _ := strings.Cut(claim.Spec.VolumeName, ".")
		if !isRepeat || !strings.HasPrefix(id, strings.ToLower(r.ID)) || !c.IncludesNode(node) || !c.IncludesPool(poolName) {
			return nil, false, fmt.Errorf("claim %s/%s exists, and is never overwritten; restore to a new name, or delete it first", r.Namespace, r.Claim)
		}
		request := claim.Spec.Resources.Requests.Storage()
		if r.Size > request.Value() {
			return nil, false, fmt.Errorf("an earlier run has made claim %s/%s with %s; delete it to restore with a larger size", r.Namespace, r.Claim, request)
		}
		r.ID, r.Size, in.Node, in.Pool = id, request.Value(), node, poolName
		return in, false, nil
	}
	if err := swap.IgnoreNotFound(err); err != nil || r.Class == "" {
		return in, true, err
	}
	class, err := c.Client.StorageV1().StorageClasses().Get(ctx, r.Class, metav1.GetOptions{})
	if err != nil {
		return nil, true, err
	}
	made, isOurs := pvsource.OfProvisioner(class.Provisioner)
	if in.Pool = made.Pool; !isOurs || !c.IncludesPool(made.Pool) {
		return nil, true, fmt.Errorf("class %s is not one of %s", r.Class, cmp.Or(c.Pool, "any pool of Stowage's"))
	}
	return in, true, nil
}

// find returns a claim's backup with the given ID, or its newest. It looks only among that claim's backups, so that an
// ID can never select another namespace's.
func (l BackupList) find(of, id string) (b backup.Backup, err error) {
	subject, own := "claim "+of, slices.DeleteFunc(slices.Clone(l.Backups), func(b backup.Backup) bool { return b.Claim != of })
	if inline := slices.DeleteFunc(slices.Clone(l.Backups), func(b backup.Backup) bool { return b.Volume != of }); len(own) == 0 && len(inline) > 0 {
		subject, own = "inline volume "+of, inline
	}
	if id != "" {
		b, err = backup.WithID(own, id, subject)
	} else if b, err = backup.Newest(own, subject); err == nil && l.Err() != nil {
		err = errors.New("a newer backup may be out of reach; choose with --id or --pool")
	}
	if err != nil {
		return b, errors.Join(errors.New(strings.ReplaceAll(err.Error(), "`backup ls`", "`kubectl stowage backup ls -A`")), l.Err())
	}
	return b, nil
}

// placeRestore chooses the node with the most room, of those that accept new pods and new volumes. A node that was
// named with --node need only have the pool.
func placeRestore(ctx context.Context, c *cluster.Cluster, from *restoreSource, reports []cluster.NodeResult) error {
	most := int64(-1)
	for _, a := range reports {
		i := slices.IndexFunc(a.Pools, func(p report.Pool) bool { return p.Name == from.pool && p.Installed })
		if i < 0 {
			continue
		}
		p := a.Pools[i]
		node, err := c.Client.CoreV1().Nodes().Get(ctx, a.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		isTaintedOrCordoned := node.Spec.Unschedulable || slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Effect != corev1.TaintEffectPreferNoSchedule })
		isUnfit := !p.Chosen || p.Error != "" || slices.ContainsFunc(p.Findings, func(f report.Finding) bool { return f.Check == "backup" })
		free := *cmp.Or(p.Disk.Free, new(int64))
		if free <= most || c.Node == "" && (isUnfit || isTaintedOrCordoned && p.Reach == backends.OwnNode) {
			continue
		}
		if most, from.via = free, a.Name; p.Reach == backends.OwnNode {
			from.node = a.Name
		}
	}
	if from.via == "" {
		none := fmt.Errorf("no untainted node has a healthy pool %s; see `kubectl stowage doctor`, or name one with --node", from.pool)
		return errors.Join(none, cluster.Incomplete(cluster.FailuresIn(reports)))
	}
	return nil
}

// provisionFromBackup restores the backup to a new volume. It then calls provision, which finds that volume, checks
// that it is the claim's, and describes it.
func provisionFromBackup(ctx context.Context, c *cluster.Cluster, from restoreSource, b backup.Backup, options map[string]string) (flex.Reply, error) {
	name, size := options[flex.NameKey], strconv.FormatInt(from.size, 10)
	// A volume appears only once it is complete, so one that exists was restored by an earlier run.
	if isThere, err := hasVolume(ctx, c, from, name); err != nil && !cluster.HasCode(err, flex.InUse) {
		return flex.Reply{}, err
	} else if !isThere {
		_, err := cluster.Call[backup.Restored](ctx, c, from.via, from.pool, "backup", "restore", "-o=json", "--from="+b.Volume, "--id="+b.ID,
			"--size="+size, "--claim="+options[flex.ClaimKey], "--many-nodes="+options[flex.ManyNodesKey], "--", name)
		if err != nil {
			return flex.Reply{}, err
		}
	}
	options["requestBytes"] = size
	return callProvision(ctx, c, from.via, from.pool, options)
}

// hasVolume reports whether the volume exists. For one that is still being restored it returns an InUse error.
func hasVolume(ctx context.Context, c *cluster.Cluster, from restoreSource, name string) (bool, error) {
	_, err := cluster.Call[report.Volume](ctx, c, from.via, from.pool, "describe", "-o=json", "--", name)
	if cluster.HasCode(err, flex.NotFound) {
		return false, nil
	}
	return err == nil, err
}

// withdraw deletes the claim of an interrupted restore, if the driver confirms that it left no volume. It reports
// whether it did.
func withdraw(ctx context.Context, c *cluster.Cluster, r Restored, from restoreSource) bool {
	if r.Volume == "" {
		return false
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.Timeout)
	defer cancel()
	if isThere, err := hasVolume(ctx, c, from, r.Volume); isThere || err != nil {
		return false
	}
	claims := c.Client.CoreV1().PersistentVolumeClaims(r.Namespace)
	claim, err := claims.Get(ctx, r.Claim, metav1.GetOptions{})
	return err == nil && claim.Spec.VolumeName == r.Volume && claims.Delete(ctx, r.Claim, *metav1.NewPreconditionDeleteOptions(string(claim.UID))) == nil
}

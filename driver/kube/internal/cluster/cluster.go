package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// PoolsConfigMap names the ConfigMap that holds each pool's file.
const PoolsConfigMap = pool.Vendor + "-pools"

// ErrNoAgents means that the cluster has no Stowage DaemonSet.
var ErrNoAgents = errors.New("no agent runs in this cluster")

// Cluster is one command's connection to an installation. Call Find before any other method.
type Cluster struct {
	Client kubernetes.Interface
	Config *rest.Config

	// Node and Pool, if set, limit the command to that node and that pool.
	Node, Pool string

	// Timeout is how long a node's drivers may take to answer a query.
	Timeout time.Duration

	// Find sets the remaining fields. DaemonSet is nil if there is none.
	AgentNamespace string
	DaemonSet      *appsv1.DaemonSet
	Agents         map[string]*corev1.Pod // each agent's pod, by node name
	Pools          map[string]string      // each pool's pool.yaml, by pool name

	// missingAgents lists the nodes that have no agent, if the DaemonSet has fewer pods than it should.
	missingAgents []string
}

// Find locates the agents and reads their pools. If it returns ErrNoAgents, the Cluster can still be used to inspect or
// remove what is left of an installation.
func (c *Cluster) Find(ctx context.Context) error {
	c.Agents, c.Pools = map[string]*corev1.Pod{}, map[string]string{}
	err := c.findNamespace(ctx)
	if apierrors.IsForbidden(err) {
		return wrapIf(c.findAgents(ctx), "you may not get the ClusterRoleBinding "+pool.Vendor+", so the agents were looked for in their usual namespace")
	} else if err != nil {
		return err
	}
	return c.findAgents(ctx)
}

func wrapIf(err error, note string) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w (%s)", err, note)
}

func (c *Cluster) findAgents(ctx context.Context) error {
	files, err := c.Client.CoreV1().ConfigMaps(c.AgentNamespace).Get(ctx, PoolsConfigMap, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	} else if err == nil {
		for file, text := range files.Data {
			c.Pools[strings.TrimSuffix(file, ".yaml")] = text
		}
	}
	daemonSet, err := c.Client.AppsV1().DaemonSets(c.AgentNamespace).Get(ctx, pool.Vendor, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("%w: namespace %s has no DaemonSet %s", ErrNoAgents, c.AgentNamespace, pool.Vendor)
	} else if err != nil {
		return err
	}
	c.DaemonSet = daemonSet
	pods, err := c.Client.CoreV1().Pods(c.AgentNamespace).List(ctx, metav1.ListOptions{LabelSelector: agent.Selector})
	if err != nil {
		return err
	}
	for i := range pods.Items {
		pod := &pods.Items[i]
		if node := nodeOf(pod); metav1.IsControlledBy(pod, daemonSet) && (c.Agents[node] == nil || pod.DeletionTimestamp == nil) {
			c.Agents[node] = pod
		}
	}
	if len(c.Agents) >= int(daemonSet.Status.DesiredNumberScheduled) {
		return nil
	}
	nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: labels.Set(daemonSet.Spec.Template.Spec.NodeSelector).String()})
	if err != nil {
		return err
	}
	for _, node := range nodes.Items {
		if c.Agents[node.Name] == nil {
			c.missingAgents = append(c.missingAgents, node.Name)
		}
	}
	return nil
}

// findNamespace reads the agents' namespace from the ClusterRoleBinding. It does not search for the DaemonSet, because
// any tenant could create one with the same name.
func (c *Cluster) findNamespace(ctx context.Context) error {
	c.AgentNamespace = pool.Vendor
	binding, err := c.Client.RbacV1().ClusterRoleBindings().Get(ctx, pool.Vendor, metav1.GetOptions{})
	if err == nil && len(binding.Subjects) > 0 {
		c.AgentNamespace = cmp.Or(binding.Subjects[0].Namespace, c.AgentNamespace)
	}
	return swap.IgnoreNotFound(err)
}

// nodeOf returns an agent's node. For a pod that has not been scheduled, it reads the node affinity that the DaemonSet
// gave it.
func nodeOf(pod *corev1.Pod) string {
	if a := pod.Spec.Affinity; pod.Spec.NodeName == "" && a != nil && a.NodeAffinity != nil && a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		for _, term := range a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			for _, field := range term.MatchFields {
				return strings.Join(field.Values, ",")
			}
		}
	}
	return pod.Spec.NodeName
}

// Serves reports whether the pool is configured and an agent is ready on the node, or on any node if that is empty.
func (c *Cluster) Serves(poolName, node string) bool {
	for name, pod := range c.Agents {
		if (node == "" || node == name) && agent.IsReady(pod) {
			return c.HasPool(poolName)
		}
	}
	return false
}

// HasPool reports whether the agents' ConfigMap has the pool.
func (c *Cluster) HasPool(name string) bool {
	_, found := c.Pools[name]
	return found
}

// IncludesPool reports whether --pool allows the pool.
func (c *Cluster) IncludesPool(name string) bool { return c.Pool == "" || c.Pool == name }

// IncludesNode reports whether --node allows the node.
func (c *Cluster) IncludesNode(name string) bool { return c.Node == "" || c.Node == name }

// PoolOf returns the pool of a PV, and reports whether the PV is Stowage's and the command includes that pool.
func (c *Cluster) PoolOf(pv *corev1.PersistentVolume) (name string, ok bool) {
	source, ok := pvsource.Of(pv)
	return source.Pool, ok && c.IncludesPool(source.Pool)
}

// ListPVs returns the PVs of the pools that the command includes.
func (c *Cluster) ListPVs(ctx context.Context) ([]corev1.PersistentVolume, error) {
	all, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(all.Items, func(pv corev1.PersistentVolume) bool {
		_, ok := c.PoolOf(&pv)
		return !ok
	}), nil
}

// PVOfVolume returns the PV of a pool's volume, or nil.
func (c *Cluster) PVOfVolume(ctx context.Context, poolName, name string) (*corev1.PersistentVolume, error) {
	volumes, err := c.ListPVs(ctx)
	for i := range volumes {
		if source, _ := pvsource.Of(&volumes[i]); source.Pool == poolName && source.Volume == name {
			return &volumes[i], nil
		}
	}
	return nil, err
}

// ClaimOf returns the NAMESPACE/NAME in a PV's claimRef, or "".
func ClaimOf(pv *corev1.PersistentVolume) string {
	if pv.Spec.ClaimRef == nil {
		return ""
	}
	return pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name
}

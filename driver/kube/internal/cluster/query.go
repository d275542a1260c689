package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"

	"stowage/backends"
	"stowage/driver/internal/managed"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

const (
	// firstByteShare sets how long a node may take to send its first byte: the timeout divided by this. A node that
	// misses it counts as unreachable.
	firstByteShare = 3

	// stopTime is how long a driver gets to exit after its timeout.
	stopTime = 10 * time.Second

	nodesAtOnce = 64
)

// NodeResult is one node's report, or the error that prevented it.
type NodeResult struct {
	report.Node
	Name string
	Err  error
}

// QueryNodes asks the nodes about a topic in parallel. It returns a result for each node that has an agent or should
// have one, sorted by name.
func (c *Cluster) QueryNodes(ctx context.Context, topic report.Topic) ([]NodeResult, error) {
	nodes := slices.DeleteFunc(slices.AppendSeq(slices.Clone(c.missingAgents), maps.Keys(c.Agents)), func(node string) bool { return !c.IncludesNode(node) })
	slices.Sort(nodes)
	if c.Node != "" && len(nodes) == 0 {
		return nil, c.NoSuchNode(c.Node)
	}
	reports := make([]NodeResult, len(nodes))
	turns := make(chan struct{}, nodesAtOnce)
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() {
			turns <- struct{}{}
			defer func() { <-turns }()
			reports[i].Name = node
			reports[i].Node, reports[i].Err = c.queryNode(ctx, node, topic)
		})
	}
	asking.Wait()
	return reports, ctx.Err()
}

// Responsive returns a copy of c without the nodes that failed to answer, so that a later query does not wait for them
// again.
func (c *Cluster) Responsive(reports []NodeResult) *Cluster {
	rest := *c
	rest.Agents, rest.missingAgents = maps.Clone(c.Agents), nil
	for _, a := range reports {
		if a.Err != nil {
			delete(rest.Agents, a.Name)
		}
	}
	return &rest
}

// NoSuchNode returns the error for a node that has no agent.
func (c *Cluster) NoSuchNode(node string) error {
	return fmt.Errorf("no agent runs on a node named %s; `kubectl get pods -n %s -o wide` shows where they run", backends.Quote(node), c.AgentNamespace)
}

// CheckPoolExists returns an error if --pool names no known pool, so that a typo does not look like an empty pool.
func (c *Cluster) CheckPoolExists(reports []NodeResult) error {
	if c.Pool == "" || c.HasPool(c.Pool) || slices.ContainsFunc(reports, func(a NodeResult) bool { return len(a.Pools) > 0 || a.Err != nil }) {
		return nil
	}
	return fmt.Errorf("there is no pool %s; the agents have [%s]", backends.Quote(c.Pool), strings.Join(slices.Sorted(maps.Keys(c.Pools)), ", "))
}

func (c *Cluster) queryNode(ctx context.Context, node string, topic report.Topic) (answer report.Node, err error) {
	firstByteTimeout := c.Timeout / firstByteShare
	ctx, cancel := context.WithTimeout(ctx, firstByteTimeout+c.Timeout+stopTime)
	defer cancel()
	stdout := &firstByteWriter{timer: time.AfterFunc(firstByteTimeout, cancel)}
	defer stdout.timer.Stop()
	var stderr bytes.Buffer
	err = c.exec(ctx, node, []string{"/stowage-kube", "report", "--timeout=" + c.Timeout.String(), "--pool=" + c.Pool, string(topic)}, stdout, &stderr)
	switch {
	case ctx.Err() != nil && err != nil:
		return answer, errors.New("the node does not answer; if it is only busy, raise --timeout")
	case strings.Contains(stderr.String(), "No help topic"):
		return answer, errors.New("the node's agent is too old to answer; upgrade the installation")
	case err != nil:
		return answer, errors.New(cmp.Or(strings.TrimSpace(stderr.String()), err.Error()))
	}
	if err := json.Unmarshal(stdout.text.Bytes(), &answer); err != nil {
		return answer, fmt.Errorf("the node's answer cannot be read: %w", err)
	}
	for i := range answer.Pools {
		rewriteAdvice(node, &answer.Pools[i])
	}
	return answer, nil
}

func rewriteAdvice(node string, p *report.Pool) {
	texts := []*string{&p.Error, &p.InstallError}
	for i := range p.Findings {
		texts = append(texts, &p.Findings[i].Problem, &p.Findings[i].Remedy)
	}
	for _, text := range texts {
		*text = managed.ForKubectl(*text, node, p.Name)
	}
}

// firstByteWriter collects a node's output, and stops a timer when the first of it arrives.
type firstByteWriter struct {
	timer *time.Timer
	text  bytes.Buffer
}

func (g *firstByteWriter) Write(output []byte) (int, error) {
	g.timer.Stop()
	return g.text.Write(output)
}

// Exec runs the driver on c.Node for c.Pool. A non-zero exit status is a [k8s.io/client-go/util/exec.ExitError].
func (c *Cluster) Exec(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	if c.Node == "" && len(c.Agents) != 1 {
		return errors.New("say which node with --node")
	}
	node := c.Node
	for only := range c.Agents {
		node = cmp.Or(node, only)
	}
	if c.Agents[node] == nil {
		return c.NoSuchNode(c.Node)
	}
	return c.exec(ctx, node, append([]string{"/stowage", "--pool=" + c.Pool}, args...), stdout, stderr)
}

func (c *Cluster) exec(ctx context.Context, node string, command []string, stdout, stderr io.Writer) error {
	return c.ExecInAgent(ctx, node, command, remotecommand.StreamOptions{Stdout: stdout, Stderr: stderr})
}

// ExecInAgent runs a command in the container of a node's agent, through pods/exec.
func (c *Cluster) ExecInAgent(ctx context.Context, node string, command []string, streams remotecommand.StreamOptions) error {
	pod := c.Agents[node]
	if pod == nil {
		return fmt.Errorf("it has no agent; `kubectl describe daemonset -n %s %s` shows a quota or an admission rule that refuses its pod", c.AgentNamespace, pool.Vendor)
	}
	if err := checkRunning(pod); err != nil {
		return err
	}
	request := c.Client.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{Container: pool.Vendor, Command: command, Stdin: streams.Stdin != nil, Stdout: true, Stderr: true}, scheme.ParameterCodec)
	executor, err := remotecommand.NewSPDYExecutor(c.Config, http.MethodPost, request.URL())
	if err != nil {
		return err
	}
	// Run it in a goroutine: client-go ignores ctx while it waits for the API server to reach the node.
	done := make(chan error, 1)
	go func() {
		done <- executor.StreamWithContext(ctx, streams)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// checkRunning fails at once for an agent that Kubernetes knows to be stopped or unreachable, to avoid waiting for the
// timeout. An agent that is running but not yet ready passes.
func checkRunning(pod *corev1.Pod) error {
	for _, container := range pod.Status.ContainerStatuses {
		switch waiting := container.State.Waiting; {
		case waiting != nil:
			return fmt.Errorf("the agent's pod %s is not running: %s", pod.Name, waiting.Reason)
		case container.Ready && !agent.IsReady(pod):
			return errors.New("the node does not answer: Kubernetes has lost touch with it")
		case container.State.Running != nil:
			return nil
		}
	}
	return fmt.Errorf("the agent's pod %s is not running; `kubectl describe pod -n %s %[1]s` says why", pod.Name, pod.Namespace)
}

// Failure is a node, or a pool on a node, that did not answer completely.
type Failure struct {
	Node  string `json:"node"`
	Pool  string `json:"pool,omitempty"`
	Error string `json:"error"`
}

func (f Failure) String() string {
	if f.Pool == "" {
		return fmt.Sprintf("node %s: %s", f.Node, f.Error)
	}
	return fmt.Sprintf("node %s, pool %s: %s", f.Node, f.Pool, f.Error)
}

// FailuresIn returns the nodes and pools that did not answer completely.
func FailuresIn(reports []NodeResult) []Failure {
	failures := []Failure{}
	for _, a := range reports {
		if a.Err != nil {
			failures = append(failures, Failure{Node: a.Name, Error: a.Err.Error()})
		}
		for _, p := range a.Pools {
			if p.Error != "" {
				failures = append(failures, Failure{a.Name, p.Name, p.Error})
			}
		}
	}
	return failures
}

// HasDriver reports whether a pool's driver is installed on the node.
func (a NodeResult) HasDriver(poolName string) bool {
	return slices.ContainsFunc(a.Pools, func(p report.Pool) bool { return p.Name == poolName && p.Installed })
}

// PoolNamed returns the node's report on a pool, which is zero if it has none.
func (a NodeResult) PoolNamed(name string) report.Pool {
	if i := slices.IndexFunc(a.Pools, func(p report.Pool) bool { return p.Name == name }); i >= 0 {
		return a.Pools[i]
	}
	return report.Pool{}
}

// Incomplete returns an error that lists the failures, or nil if there are none.
func Incomplete(failures []Failure) error {
	if len(failures) == 0 {
		return nil
	}
	var lines []string
	for _, f := range failures {
		lines = append(lines, f.String())
	}
	return fmt.Errorf("the list may be incomplete: %s", strings.Join(lines, "\n"))
}

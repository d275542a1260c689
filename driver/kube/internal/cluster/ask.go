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

// nodeResult is one node's report, or the error that prevented it.
type nodeResult struct {
	report.Node
	name string
	err  error
}

// queryNodes asks the nodes about a topic in parallel. It returns a result for each node that has an agent or should
// have one, sorted by name.
func (c *Cluster) queryNodes(ctx context.Context, topic report.Topic) ([]nodeResult, error) {
	nodes := slices.DeleteFunc(slices.AppendSeq(slices.Clone(c.missingAgents), maps.Keys(c.agents)), func(node string) bool { return !c.includesNode(node) })
	slices.Sort(nodes)
	if c.Node != "" && len(nodes) == 0 {
		return nil, c.noSuchNode()
	}
	reports := make([]nodeResult, len(nodes))
	turns := make(chan struct{}, nodesAtOnce)
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() {
			turns <- struct{}{}
			defer func() { <-turns }()
			reports[i].name = node
			reports[i].Node, reports[i].err = c.queryNode(ctx, node, topic)
		})
	}
	asking.Wait()
	return reports, ctx.Err()
}

// responsive returns a copy of c without the nodes that failed to answer, so that a later query does not wait for them
// again.
func (c *Cluster) responsive(reports []nodeResult) *Cluster {
	rest := *c
	rest.agents, rest.missingAgents = maps.Clone(c.agents), nil
	for _, a := range reports {
		if a.err != nil {
			delete(rest.agents, a.name)
		}
	}
	return &rest
}

// noSuchNode returns the error for a node that has no agent.
func (c *Cluster) noSuchNode() error {
	return fmt.Errorf("no agent runs on a node named %s; `kubectl get pods -n %s -o wide` shows where they run", backends.Quote(c.Node), c.namespace)
}

// checkPoolExists returns an error if --pool names no known pool, so that a typo does not look like an empty pool.
func (c *Cluster) checkPoolExists(reports []nodeResult) error {
	if c.Pool == "" || c.hasPool(c.Pool) || slices.ContainsFunc(reports, func(a nodeResult) bool { return len(a.Pools) > 0 || a.err != nil }) {
		return nil
	}
	return fmt.Errorf("there is no pool %s; the agents have [%s]", backends.Quote(c.Pool), strings.Join(slices.Sorted(maps.Keys(c.pools)), ", "))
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
	if c.Node == "" && len(c.agents) != 1 {
		return errors.New("say which node with --node")
	}
	node := c.Node
	for only := range c.agents {
		node = cmp.Or(node, only)
	}
	if c.agents[node] == nil {
		return c.noSuchNode()
	}
	return c.exec(ctx, node, append([]string{"/stowage", "--pool=" + c.Pool}, args...), stdout, stderr)
}

func (c *Cluster) exec(ctx context.Context, node string, command []string, stdout, stderr io.Writer) error {
	return c.execWith(ctx, node, command, remotecommand.StreamOptions{Stdout: stdout, Stderr: stderr})
}

// execWith runs a command in the container of a node's agent, through pods/exec.
func (c *Cluster) execWith(ctx context.Context, node string, command []string, streams remotecommand.StreamOptions) error {
	pod := c.agents[node]
	if pod == nil {
		return fmt.Errorf("it has no agent; `kubectl describe daemonset -n %s %s` shows a quota or an admission rule that refuses its pod", c.namespace, pool.Vendor)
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

// failuresIn returns the nodes and pools that did not answer completely.
func failuresIn(reports []nodeResult) []Failure {
	failures := []Failure{}
	for _, a := range reports {
		if a.err != nil {
			failures = append(failures, Failure{Node: a.name, Error: a.err.Error()})
		}
		for _, p := range a.Pools {
			if p.Error != "" {
				failures = append(failures, Failure{a.name, p.Name, p.Error})
			}
		}
	}
	return failures
}

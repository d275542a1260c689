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
	// greetingShare is the part of the timeout, one in so many, that a node has to show that it is there.
	greetingShare = 3

	// stopTime is for a driver to stop once its time is up.
	stopTime = 10 * time.Second

	nodesAtOnce = 64
)

// answer is one node's.
type answer struct {
	report.Node
	name string
	err  error
}

// askAll returns an answer for each node that has an agent, or ought to, by name.
func (c *Cluster) askAll(ctx context.Context, topic report.Topic) ([]answer, error) {
	nodes := slices.DeleteFunc(slices.AppendSeq(slices.Clone(c.lacking), maps.Keys(c.agents)), func(node string) bool { return !c.looksAtNode(node) })
	slices.Sort(nodes)
	if c.Node != "" && len(nodes) == 0 {
		return nil, c.noSuchNode()
	}
	answers := make([]answer, len(nodes))
	turns := make(chan struct{}, nodesAtOnce)
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() {
			turns <- struct{}{}
			defer func() { <-turns }()
			answers[i].name = node
			answers[i].Node, answers[i].err = c.ask(ctx, node, topic)
		})
	}
	asking.Wait()
	return answers, ctx.Err()
}

// answering leaves out the nodes that have failed to answer, so that none is waited for twice.
func (c *Cluster) answering(answers []answer) *Cluster {
	rest := *c
	rest.agents, rest.lacking = maps.Clone(c.agents), nil
	for _, a := range answers {
		if a.err != nil {
			delete(rest.agents, a.name)
		}
	}
	return &rest
}

func (c *Cluster) noSuchNode() error {
	return fmt.Errorf("no agent runs on a node named %s; `kubectl get pods -n %s -o wide` shows where they run", backends.Quote(c.Node), c.namespace)
}

// checkPoolExists tells a mistyped --pool from a pool with nothing to show.
func (c *Cluster) checkPoolExists(answers []answer) error {
	if c.Pool == "" || c.hasPool(c.Pool) || slices.ContainsFunc(answers, func(a answer) bool { return len(a.Pools) > 0 || a.err != nil }) {
		return nil
	}
	return fmt.Errorf("there is no pool %s; the agents have [%s]", backends.Quote(c.Pool), strings.Join(slices.Sorted(maps.Keys(c.pools)), ", "))
}

func (c *Cluster) ask(ctx context.Context, node string, topic report.Topic) (answer report.Node, err error) {
	greetingTime := c.Timeout / greetingShare
	ctx, cancel := context.WithTimeout(ctx, greetingTime+c.Timeout+stopTime)
	defer cancel()
	stdout := &greeted{silence: time.AfterFunc(greetingTime, cancel)}
	defer stdout.silence.Stop()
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
		adviseFor(node, &answer.Pools[i])
	}
	return answer, nil
}

func adviseFor(node string, p *report.Pool) {
	texts := []*string{&p.Error, &p.InstallError}
	for i := range p.Findings {
		texts = append(texts, &p.Findings[i].Problem, &p.Findings[i].Remedy)
	}
	for _, text := range texts {
		*text = managed.ForKubectl(*text, node, p.Name)
	}
}

// greeted collects a node's output, and stops a timer at the first of it.
type greeted struct {
	silence *time.Timer
	text    bytes.Buffer
}

func (g *greeted) Write(output []byte) (int, error) {
	g.silence.Stop()
	return g.text.Write(output)
}

// Exec runs the driver on c.Node for c.Pool. An exit status other than zero is a [k8s.io/client-go/util/exec.ExitError].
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
	// While it waits for the API server to reach the node, the library does not heed ctx.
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

// checkRunning spares the wait for a node that Kubernetes knows to be silent. An agent that is only starting is asked.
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

// Failure is a node, or a pool on it, that did not answer in full.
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

func failuresIn(answers []answer) []Failure {
	failures := []Failure{}
	for _, a := range answers {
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

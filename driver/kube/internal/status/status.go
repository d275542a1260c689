// Package status is how the agent, and the commands that run in its container,
// tell each other things. They share a directory, which lasts as long as the pod.
package status

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

// Dir is that directory.
type Dir string

// DefaultDir is where the DaemonSet mounts it.
const DefaultDir = "/run/stowage"

// Agent is what the agent knows and a driver does not.
type Agent struct {
	Node    string `json:"node"`
	Version string `json:"version"`
	Ready   bool   `json:"ready"`

	// Root is where the container has the node's root, and PluginDir is on the node.
	Root      string `json:"root"`
	PluginDir string `json:"pluginDir"`

	// Problems are those that concern no one pool.
	Problems []backends.Finding `json:"problems,omitempty"`
	Pools    []Pool             `json:"pools"`
}

// Pool is one of the agent's pools, which this node need not have.
type Pool struct {
	Name string `json:"name"`

	// Chosen is set if the node has the labels that the pool lists under nodes.
	Chosen bool `json:"chosen"`

	// InstallError is why the pool's file was refused, or its driver could not be installed.
	InstallError string `json:"installError,omitempty"`
}

func (d Dir) file() string { return filepath.Join(string(d), "status.json") }

// Write replaces the status in one step.
func (d Dir) Write(a Agent) error {
	text, err := json.Marshal(a)
	if err != nil {
		return err
	}
	return host.ReplaceFile(d.file(), text, 0o600)
}

// Read returns the status that the agent last wrote.
func (d Dir) Read() (a Agent, err error) {
	text, err := os.ReadFile(d.file())
	if err != nil {
		return a, fmt.Errorf("the agent has not started: %w", err)
	}
	return a, json.Unmarshal(text, &a)
}

func (d Dir) poolDir(pool string) string { return filepath.Join(string(d), "pools", pool) }

func (d Dir) removedFile(pool string) string { return filepath.Join(d.poolDir(pool), "removed") }

// removedFor is longer than the kubelet takes to remove a pool's file once it has left the
// ConfigMap. If the file is there after that, the uninstall was abandoned or undone.
const removedFor = 3 * time.Minute

// UnlessRemoved runs install, unless the pool's driver has just been removed on purpose.
func (d Dir) UnlessRemoved(ctx context.Context, pool string, install func() error) (removed bool, err error) {
	if lock, err := d.lock(ctx, pool); err == nil { // older manifests mount no directory, and then nothing can remove a pool
		defer lock.Close()
	}
	if mark, err := os.Stat(d.removedFile(pool)); err == nil && time.Since(mark.ModTime()) < removedFor {
		return true, nil
	}
	return false, install()
}

// Remove runs uninstall and, if that succeeds, keeps the agent from installing the pool again at once.
func (d Dir) Remove(ctx context.Context, pool string, uninstall func() error) error {
	lock, err := d.lock(ctx, pool)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := uninstall(); err != nil {
		return err
	}
	return os.WriteFile(d.removedFile(pool), nil, 0o600)
}

func (d Dir) lock(ctx context.Context, pool string) (*os.File, error) {
	if err := os.MkdirAll(d.poolDir(pool), 0o700); err != nil {
		return nil, err
	}
	return host.LockDir(ctx, d.poolDir(pool))
}

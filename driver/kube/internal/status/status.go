// Package status shares state between the agent and the commands that `kubectl stowage` executes in its container. They
// use files in a directory that lasts as long as the pod.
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

// Dir is the path of the shared directory.
type Dir string

// DefaultDir is where the DaemonSet mounts the directory.
const DefaultDir = "/run/stowage"

// Agent is the agent's status: the facts that a driver cannot report.
type Agent struct {
	Node    string `json:"node"`
	Version string `json:"version"`
	Ready   bool   `json:"ready"`

	// Root is where the node's root filesystem is mounted in the container. PluginDir is a path on the node.
	Root      string `json:"root"`
	PluginDir string `json:"pluginDir"`

	// Problems are the agent's own findings, and are not about any one pool.
	Problems []backends.Finding `json:"problems,omitempty"`
	Pools    []Pool             `json:"pools"`
}

// Pool is one of the agent's pools. It may not be installed on this node.
type Pool struct {
	Name string `json:"name"`

	// Chosen is set if the node matches the pool's `nodes` labels.
	Chosen bool `json:"chosen"`

	// InstallError is why the pool's file was refused, or its driver could not be installed.
	InstallError string `json:"installError,omitempty"`
}

func (d Dir) file() string { return filepath.Join(string(d), "status.json") }

// Write replaces the status atomically.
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

// removedFor is how long the agent refrains from reinstalling an uninstalled pool. It is longer than the kubelet takes
// to remove a pool's file that has left the ConfigMap. If the file is still there afterwards, the uninstall was
// abandoned or undone.
const removedFor = 3 * time.Minute

// UnlessRemoved runs install, unless the pool was uninstalled within removedFor.
func (d Dir) UnlessRemoved(ctx context.Context, pool string, install func() error) (removed bool, err error) {
	if lock, err := d.lock(ctx, pool); err == nil { // older manifests mount no directory, and then Remove cannot run either
		defer lock.Close()
	}
	if mark, err := os.Stat(d.removedFile(pool)); err == nil && time.Since(mark.ModTime()) < removedFor {
		return true, nil
	}
	return false, install()
}

// Remove runs uninstall and, if that succeeds, stops the agent from reinstalling the pool for removedFor.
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

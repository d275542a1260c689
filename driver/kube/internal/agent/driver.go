package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"stowage/driver/flex"
	"stowage/driver/pool"
)

// callTimeout limits a call of the driver. It is only a fallback, since Stowage enforces its own deadline.
const callTimeout = 15 * time.Minute

// Driver is a FlexVolume driver that can provision. The package provisioner documents its fields.
type Driver struct {
	Provisioner string
	FlexName    string
	Executable  string
	Root        string
	Upkeep      func(context.Context) error
}

// identify calls a Stowage driver's init to learn which pool it serves. Other drivers are not called, because they were
// written for a provisioner that calls only provision and delete.
func (p *provisioner) identify(ctx context.Context) error {
	name, isStowage := strings.CutPrefix(p.FlexName, pool.Vendor+"/")
	if !isStowage {
		return nil
	}
	reply, err := p.call(ctx, "init")
	if err != nil {
		return err
	}
	if reply.Pool == nil || reply.Pool.Name != name {
		return fmt.Errorf("%s does not serve the pool %q, so pods would not find its volumes; run the installed driver, or set STOWAGE_POOL", p.Executable, name)
	}
	p.pool = reply.Pool
	return nil
}

// runDriver runs the pool's installed driver with args, and decodes the JSON that it prints.
func runDriver[Answer any](ctx context.Context, p *provisioner, args ...string) (answer Answer, err error) {
	s := p.currentState()
	if s.executable == "" {
		return answer, fmt.Errorf("node %s has no driver %s: %w", p.Node, p.FlexName, cmp.Or(p.checkAvailable(), errStarting))
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if answer, err = RunJSON[Answer](Command(ctx, p.Root, s.executable, args...)); err != nil {
		err = fmt.Errorf("%s %s failed: %w", p.FlexName, args[0], err)
	}
	return answer, err
}

// call runs a verb of the driver. If it returns an error, the reply still holds the error's code.
func (p *provisioner) call(ctx context.Context, args ...string) (flex.Reply, error) {
	reply, err := runDriver[flex.Reply](ctx, p, args...)
	if err == nil && reply.Status != flex.Success {
		err = fmt.Errorf("%s %s failed: %s", p.FlexName, args[0], cmp.Or(reply.Message, fmt.Sprintf("its status is %q", reply.Status)))
	}
	if err != nil {
		p.callFailed.send()
	}
	return reply, err
}

func (p *provisioner) callWith(ctx context.Context, verb string, options map[string]string, more ...string) (flex.Reply, error) {
	text, err := json.Marshal(options)
	if err != nil {
		return flex.Reply{}, err
	}
	return p.call(ctx, append([]string{verb, string(text)}, more...)...)
}

// listedVolume is one volume in the output of the driver's ls.
type listedVolume struct {
	Name       string `json:"name"`
	Size       int64  `json:"size"`
	Claim      string `json:"claim"`
	SinglePod  bool   `json:"singlePod"`
	VolumeMode string `json:"volumeMode"`
}

func (p *provisioner) list(ctx context.Context) ([]listedVolume, error) {
	return runDriver[[]listedVolume](ctx, p, "ls", "--quick", "-o=json")
}

func (p *provisioner) describe(ctx context.Context, name string) (listedVolume, error) {
	return runDriver[listedVolume](ctx, p, "describe", "-o=json", "--", name)
}

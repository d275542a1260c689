package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"strings"

	"github.com/urfave/cli/v2"
	"k8s.io/apimachinery/pkg/util/validation"

	"stowage/driver/kube/internal/agent"
)

// gcPercent trades a little CPU time for less memory, since an agent runs on every node.
const gcPercent = 30

// provisionerCommand has the flags, and the defaults, of the flex provisioner
// in kubernetes-retired/external-storage.
func provisionerCommand() *cli.Command {
	return &cli.Command{
		Name:  "provisioner",
		Usage: "Provision claims by executing any FlexVolume driver",
		Flags: append(servingFlags(),
			&cli.StringFlag{Name: "provisioner", Value: "example.com/default", Usage: "serve the StorageClasses whose provisioner is `NAME`"},
			&cli.StringFlag{Name: "execCommand", Value: "/opt/storage/flex-provision.sh", Usage: "the `PROGRAM` to call with provision and delete"},
			&cli.StringFlag{Name: "flexDriver", Value: "flex", Usage: "the driver that PVs name, `VENDOR/NAME`"},
			&cli.BoolFlag{Name: "leader-elect", Value: true, Usage: "work only while holding a Lease; node-local pools need none"},
			// Existing deployments of that provisioner often pass its logging flags, so accept and ignore them.
			&cli.StringFlag{Name: "v", Hidden: true},
			&cli.BoolFlag{Name: "logtostderr", Aliases: []string{"alsologtostderr"}, Hidden: true},
		),
		Action: func(c *cli.Context) error {
			d := agent.Driver{Provisioner: c.String("provisioner"), FlexName: c.String("flexDriver")}
			if problems := validation.IsQualifiedName(strings.ToLower(d.Provisioner)); len(problems) > 0 {
				return fmt.Errorf("-provisioner %q: %s", d.Provisioner, problems[0])
			}
			if d.FlexName == "" {
				return errors.New("-flexDriver is empty; give the driver's VENDOR/NAME")
			}
			var err error
			if d.Executable, err = exec.LookPath(c.String("execCommand")); err != nil {
				return fmt.Errorf("-execCommand: %w", err)
			}
			var lease string
			if c.Bool("leader-elect") {
				lease = strings.NewReplacer("/", "-", "_", "-").Replace(strings.ToLower(d.Provisioner))
			}
			config := agent.Config{Drivers: []agent.Driver{d}, Lease: lease}
			if config.Client, config.Namespace, err = connect(c); err != nil {
				return err
			}
			return serve(c, config)
		},
	}
}

func servingFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "node", EnvVars: []string{"NODE_NAME"}, Usage: "this node's `NAME` in the cluster (default: the hostname)"},
		&cli.StringFlag{Name: "listen", Usage: "serve /healthz, /readyz and /metrics at `ADDRESS`, such as :29808"},
	}
}

func serve(c *cli.Context, config agent.Config) error {
	debug.SetGCPercent(gcPercent)
	config.Node, config.Listen = c.String("node"), c.String("listen")
	if config.Node == "" {
		hostname, err := os.Hostname()
		if err != nil {
			return err
		}
		config.Node = strings.ToLower(hostname) // as the kubelet does
	}
	return agent.Run(c.Context, config)
}

// Stowage-kube is the cluster side of Stowage: the agent, the provisioner, the CSI server, the manifests, and the
// commands for claims and volumes. Installed as kubectl-stowage, it is a kubectl plugin.
//
// Each file here defines the flags of one group of commands, and calls a package that does the work:
//
//	node.go, provisioner.go   internal/agent, the long-running process
//	csi.go                    internal/csi, the CSI services
//	cluster.go, snapshot.go, backup.go, export.go, move.go, convert.go
//	                          internal/cluster, the commands of `kubectl stowage`
//	volumes.go, adopt.go      volumes and adopt
//	manifests.go, class.go    install/manifests, and a StorageClass printer
//
// `kubectl stowage` reaches a node by executing hidden commands of this same program in the agent's container: report
// (node.go), driver (driver.go) and tunnel (tunnel.go).
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	utilexec "k8s.io/client-go/util/exec"

	"stowage/driver/internal/commandline"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	app := newApp(strings.Replace(filepath.Base(os.Args[0]), "kubectl-", "kubectl ", 1))
	err := app.RunContext(ctx, commandline.FlagsFirst(app, os.Args))
	stop()
	if exit, isDrivers := errors.AsType[utilexec.CodeExitError](err); isDrivers {
		os.Exit(exit.Code) // the driver has already printed the error
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %s\n", app.Name, commandline.OneLine(err.Error()))
		os.Exit(1)
	}
}

func newApp(name string) *cli.App {
	app := &cli.App{
		Name: name, HelpName: name, Version: commandline.Version,
		Usage: "Install Stowage in a cluster, see its storage, and provision claims",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "kubeconfig", Usage: "the client configuration, `FILE` (default: as kubectl finds it, or else the pod's own)"},
			&cli.StringFlag{Name: "context", Usage: "the context to use, by `NAME`"},
			&cli.StringFlag{Name: "master", Usage: "the API server's `URL`, in place of the configuration's"},
		},
		Commands: append(clusterCommands(),
			snapshotCommand(), backupCommand(), restoreCommand(), exportCommand(), moveCommand(), evacuateCommand(), convertCommand(),
			manifestsCommand(), volumesCommand(), classCommand(), adoptCommand(), provisionerCommand(), csiCommand(),
			nodeCommand(), readyCommand(), reportCommand(), driverCommand(), tunnelCommand(), &cli.Command{
				Name: "version", Usage: "Show the version",
				Action: func(c *cli.Context) error { cli.ShowVersion(c); return nil },
			}),
		ExitErrHandler:            func(*cli.Context, error) {},
		OnUsageError:              usageError,
		DisableSliceFlagSeparator: true,
	}
	setUsageErrors(app.Commands)
	return app
}

// setUsageErrors makes the commands return usage errors instead of printing help on standard output, which is often
// piped to kubectl.
func setUsageErrors(commands []*cli.Command) {
	for _, command := range commands {
		command.OnUsageError = usageError
		command.HideHelpCommand = true
		if command.ArgsUsage == "" && len(command.Subcommands) == 0 {
			command.Before = func(c *cli.Context) error {
				if c.Args().Present() {
					return usageError(c, fmt.Errorf("unexpected argument %q", c.Args().First()), false)
				}
				return nil
			}
		}
		setUsageErrors(command.Subcommands)
	}
}

func usageError(c *cli.Context, err error, _ bool) error {
	return fmt.Errorf("%w; see `%s --help`", err, c.Command.HelpName)
}

func reporting(run func(*cli.Context, kubernetes.Interface) (commandline.Report, error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		if err := commandline.CheckOutput(c); err != nil {
			return err
		}
		client, _, err := connect(c)
		if err != nil {
			return err
		}
		report, err := run(c, client)
		if err != nil {
			return err
		}
		return printReport(c, report)
	}
}

// printReport prints the whole report, and then returns an error if any part of it failed.
func printReport(c *cli.Context, report commandline.Report) error {
	if err := commandline.Write(c, report); err != nil {
		return err
	}
	if results, ok := report.(interface{ Err() error }); ok {
		return results.Err()
	}
	return nil
}

// connect returns a client, and the default namespace of the kubeconfig or the pod.
func connect(c *cli.Context) (kubernetes.Interface, string, error) {
	config, namespace, err := clientConfig(c)
	if err != nil {
		return nil, "", err
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, "", err
	}
	return client, namespace, nil
}

func clientConfig(c *cli.Context) (config *rest.Config, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = c.String("kubeconfig")
	overrides := &clientcmd.ConfigOverrides{CurrentContext: c.String("context")}
	overrides.ClusterInfo.Server = c.String("master")
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	config, err = loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("there is no cluster to talk to; pass --kubeconfig, or set KUBECONFIG")
	}
	if err != nil {
		return nil, "", err
	}
	if namespace, _, err = loader.Namespace(); err != nil {
		return nil, "", err
	}
	// The default limit of five requests a second would delay a burst of claims by many seconds.
	config.QPS, config.Burst = 100, 200
	config.WarningHandler = rest.NoWarnings{} // every PV would warn that FlexVolume is deprecated
	config.ContentType = runtime.ContentTypeProtobuf
	return config, namespace, nil
}
